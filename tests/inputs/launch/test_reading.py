"""Launch lines in scripts, manifests and logs, as people write and save them."""

import json
import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from epsim import InputError
from epsim.inputs.launch.find_commands import MAX_SCRIPT_CHARS, find_commands

LIMIT = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
PROGRAM = "python3 -m sglang.launch_server"
FLAGS = "--model-path /models/DeepSeek-V3 --tp-size 16 --moe-a2a-backend deepep"
EXPECTED = {"model": "/models/DeepSeek-V3", "tp_size": "16", "moe_a2a_backend": "deepep"}

SAME_LAUNCH = {
    "inline": f"{LIMIT}=256 {PROGRAM} {FLAGS}",
    "continued": f"export {LIMIT}=256\n{PROGRAM} \\  \n" + FLAGS.replace(" --", " \\\n  --") + " \\\n",
    "redirected": f"cd /app && export {LIMIT}='256'\nnohup {PROGRAM} > log 2>&1 {FLAGS} | tee out &",
    "variables": f'TP=16\nN=${{N:-256}}\nexport {LIMIT}=$N\nMORE="--tp=$TP"\n{PROGRAM} {FLAGS} --tp 1 $MORE',
    "array": f'ARGS=(\n  {FLAGS}  # It\'s wide.\n)\nARGS+=(--tp 16)\nenv {LIMIT}=256 {PROGRAM} "${{ARGS[@]}}"',
    "function": f'start() {{ {PROGRAM} {FLAGS} --tp "$1"; }}\nexport {LIMIT}=256\nstart 16',
    "condition": 'M=a\nif [[ "$M" == b ]]; then T=1; elif [ -n "$M" ]; then T=256; else T=2; fi\n'
    f"{LIMIT}=$T {PROGRAM} {FLAGS}",
    "case": f'case "${{ROLE:-decode}}" in prefill) T=1;; a|dec*) T=256;; *) T=2;; esac\n{LIMIT}=$T {PROGRAM} {FLAGS}',
    "slurm": f"#!/bin/bash\n#SBATCH -N 2\nsrun --export=ALL,{LIMIT}=256 bash -lc '{PROGRAM} {FLAGS}'",
    "docker": f"export {LIMIT}=256 SGLANG_X=1\ndocker run -e {LIMIT} lmsysorg/sglang {PROGRAM} {FLAGS}",
    "eval": f'CMD="{PROGRAM} {FLAGS}"\necho "$CMD"\npkill -f sglang.launch_server\nexport {LIMIT}=256\neval "$CMD"',
    "heredoc": f"ssh node1 bash <<EOF\nexport {LIMIT}=256\n{PROGRAM} {FLAGS}\nEOF\n",
    "prompt": f"root@node1:~# export {LIMIT}=256\n$ {PROGRAM} {FLAGS}",
    "markdown": f"It won't start:\n```bash\nexport {LIMIT}=256\n{PROGRAM} {FLAGS}\n```\nI don't know why.",
    "prose": f"It won't start.\nexport {LIMIT}=256\n{PROGRAM} {FLAGS}\n",
    "comment in a continuation": f"{LIMIT}=256 {PROGRAM} --tp 1 \\\n  # --dp 4 \\\n  {FLAGS}",
    "pod": f"""apiVersion: v1
kind: Pod
spec:
  containers:
  - name: decode
    command: [python3, -m, sglang.launch_server]
    args: {json.dumps([*FLAGS.split(), "--tp", "$(TP)"])}
    env:
    - {{name: TP, value: "16"}}
    - {{name: {LIMIT}, value: "256"}}
""",
    "pod with a shell": f"""kind: ConfigMap
metadata: {{name: tuning}}
data: {{{LIMIT}: "256"}}
---
kind: LeaderWorkerSet
spec:
  containers:
  - command: [/bin/sh, -c]
    envFrom: [{{configMapRef: {{name: tuning}}}}]
    args:
    - |
      exec {PROGRAM} \\
        {FLAGS}
""",
    "compose": f"services:\n  llm:\n    environment: [{LIMIT}=256]\n    entrypoint: {PROGRAM}\n"
    f"    command: >\n      {FLAGS}\n",
}


@pytest.mark.parametrize("form", SAME_LAUNCH)
def test_every_form_of_one_launch_is_read_alike(form):
    (command,) = find_commands(SAME_LAUNCH[form], {})
    assert (command.flags, command.env[LIMIT], command.sees_environment) == (EXPECTED, "256", True)
    assert "SGLANG_X" not in command.env


def test_nothing_is_run_and_nothing_comes_from_epsims_own_environment(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("TP", "8")
    trace = tmp_path / "ran"
    for value, source in (
        (f"$(touch {trace})", r"\$\(touch"),
        (f"`touch {trace}`", "`touch"),
        ("$((2*8))", r"\$\(\(2"),
    ):
        with pytest.raises(InputError, match=rf"--tp-size depends on {source}.*Pass --with '--tp-size VALUE'"):
            launch(f"{PROGRAM} {FLAGS} --tp {value}")
    with pytest.raises(InputError, match=r"line 1: --tp-size depends on \$TP.*--with TP=VALUE"):
        launch(f"{PROGRAM} {FLAGS} --tp $TP")
    assert launch(f"{PROGRAM} {FLAGS} --tp $TP --port $(touch {trace})", None, additions=["TP=4"]).flags.tp_size == 4
    assert not trace.exists()


def test_flags_that_an_undecided_condition_adds_are_never_guessed(launch):
    script = f'A=(--port 1)\nif [ "$WIDE" = 1 ]; then A+=(%s); fi\n{PROGRAM} {FLAGS} "${{A[@]}}"'
    with pytest.raises(InputError, match=r"--tp-size depends on \$WIDE"):
        launch(script % "--tp 32")
    assert launch(script % "--tp 32", None, additions=["WIDE=1"]).flags.tp_size == 32
    assert launch(script % "--tp 32", None, additions=["--tp 8"]).flags.tp_size == 8
    assert launch(script % "--log-level debug", None).flags.tp_size == 16


def test_what_is_not_understood_is_listed_without_its_value(launch):
    text = f'{LIMIT}=64\nexport SGLANG_DEEPEP_NEW=1\n{PROGRAM} {FLAGS} --port 1 --secret abc123 --host <HEAD IP> "$@"'
    read = launch(text, None)
    assert read.server.not_understood == ["--secret", "SGLANG_DEEPEP_NEW"]
    assert {"flags-unseen", "variable-not-passed"} <= read.findings.keys()
    assert "abc123" not in json.dumps(read.launch.describe())


def test_the_nodes_of_one_server_count_once_and_two_servers_each_get_a_case(launch):
    node = f"{PROGRAM} {FLAGS} --nnodes 2 --disaggregation-mode"
    text = f"{node} prefill --node-rank 0\n{node} prefill --node-rank 1\n{node} decode --tp 8\n{node} decode"
    read = launch(text, None)
    assert read.phases == ["prefill", "decode, line 3", "decode, line 4"]
    assert [read.calls(phase)[2] for phase in read.phases] == [16, 8, 16]


def test_what_a_shell_would_lose_is_pointed_out(launch):
    read = launch(f'#!/bin/sh\nexport {LIMIT}=256\nssh node1 "{PROGRAM} \\ \n {FLAGS}"', None)
    assert LIMIT not in read.env
    assert {"variable-not-passed", "line-not-continued"} <= read.findings.keys()


def test_a_version_comes_from_the_commands_own_image_and_never_from_a_comment(launch):
    own = f"docker run lmsysorg/sglang:v0.5.8 {PROGRAM} {FLAGS}"
    assert launch(f"docker pull lmsysorg/sglang:v0.4.9\n{own}", None).server.version == "0.5.8"
    assert launch(f"# was sglang==0.4.9\npip install sglang==0.5.8\n{PROGRAM} {FLAGS}", None).server.version == "0.5.8"


def test_an_image_gives_the_program_and_the_version(launch):
    container = {
        "name": "llm",
        "image": "vllm/vllm-openai:v0.20.2",
        "args": ["--model", "Qwen/Qwen3-30B-A3B", "-dp", 8],
    }
    read = launch(json.dumps({"kind": "Pod", "spec": {"containers": [container]}}))
    assert (read.server.version, read.server.where, read.flags.data_parallel_size) == ("0.20.2", "container llm", 8)


def test_a_models_folder_is_read_and_an_unknown_model_is_not_guessed(launch, tmp_path):
    line = f"{PROGRAM} {FLAGS} --model-path DeepSeek-R1-Distill --nnodes 2"
    unknown = launch(line).launch
    assert (unknown.scenario.workload.ep, unknown.scenario.workload.model) == (16, None)
    with pytest.raises(InputError, match=r"does not know the model 'DeepSeek-R1-Distill'\. Give --model"):
        unknown.runnable_scenario()
    (tmp_path / "DeepSeek-R1-Distill").mkdir()
    config = {"hidden_size": 4096, "num_experts": 64, "num_experts_per_tok": 4}
    (tmp_path / "DeepSeek-R1-Distill" / "config.json").write_text(json.dumps(config))
    shape = launch(line).job("decode").workload
    assert (shape.hidden, shape.experts, shape.dispatch_dtype) == (4096, 64, "bf16")


SGLANG_LOG = (
    "[2026-01-02 10:00:00] server_args=ServerArgs(model_path='/m/DeepSeek-V3', chat_template='a, (b', tp_size=16, "
    "dp_size=16, nnodes=2, enable_dp_attention=True, chunked_prefill_size=2048, max_running_requests=None, "
    "moe_a2a_backend='deepep', deepep_mode='auto', cuda_graph_max_bs=256, cuda_graph_bs=[1, 2, 256], mode=<M.A: 'a'>)\n"
)


def test_sglangs_log_shows_the_chunk_already_divided_and_no_variables(launch):
    read = launch(f"starting\n{SGLANG_LOG}ready\n")
    assert (read.calls("prefill")[3], read.calls("decode")[3:], read.server.not_understood) == (2048, (256, 256), [])
    assert read.findings["token-limit-unseen"].fix == f"Check that {LIMIT} is at least 256."
    with pytest.raises(InputError, match="line 1: SGLang's arguments are cut short"):
        launch(SGLANG_LOG[:150])


@pytest.mark.parametrize(
    ("log", "phase", "calls"),
    [
        (
            "[10:00] server_args={'model_path': 'DeepSeek-V3', 'tp_size': 8, 'attn_dp_size': 8, 'enable_dp_attention': "
            "True, 'moe_a2a_backend': 'deepep', 'cuda_graph_config': {'decode': {'backend': 'full', 'bs': [1, 96]}}}",
            "decode",
            ("deepep-v1", "low_latency", 8, 96, 128),
        ),
        (
            "(APIServer pid=1) INFO [a.py:2] non-default args: {'model_tag': 'DeepSeek-V3', 'data_parallel_size': 8, "
            "'enable_expert_parallel': True, 'all2all_backend': 'deepep_low_latency', 'max_num_seqs': 32, "
            "'kv_transfer_config': KVTransferConfig(kv_connector='Nixl', kv_role='kv_consumer', extra={})}",
            "decode",
            ("deepep-v1", "low_latency", 8, 32, 256),
        ),
        (
            "[TRT-LLM] [I] LLM Args:\nmodel='DeepSeek-V3' tensor_parallel_size=8 moe_expert_parallel_size=8 "
            "enable_attention_dp=True max_num_tokens=512 moe_config=MoeConfig(backend='CUTLASS', max_num_tokens=None)",
            "prefill",
            ("trtllm", "normal", 8, 512, 512),
        ),
        (
            "0: ------------------------ arguments ------------------------\n"
            + "".join(
                f"0:   {name} {'.' * (48 - len(name))} {value}\n"
                for name, value in {
                    **{"expert_model_parallel_size": 8, "hidden_size": 4096, "micro_batch_size": 1, "num_experts": 8},
                    **{"moe_latent_size": None, "moe_token_dispatcher_type": "alltoall", "seq_length": 2048},
                }.items()
            )
            + "0: -------------------- end of arguments ---------------------\n",
            "training",
            ("nccl", "normal", 8, 2048, 2048),
        ),
    ],
    ids=["sglang", "vllm", "trtllm", "megatron"],
)
def test_the_arguments_in_a_log(launch, log, phase, calls):
    assert launch(log).calls(phase) == calls


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{PROGRAM} --tp many", "--tp-size = 'many'"),
        (f"{PROGRAM} --tp 99999", "--tp-size = '99999'"),
        (f"{PROGRAM} --moe-a2a-backend deep_ep", "Did you mean 'deepep'"),
        (f"{PROGRAM} --tp 8 --deepep-config '{{\n --dp 8", "not valid shell"),
        (f"#!/bin/sh\n{'x' * MAX_SCRIPT_CHARS}\n{PROGRAM} --tp 8", "at most 262,144 characters"),
        (f"{PROGRAM} --tp 8\n" * 40, "more than 32 launch lines"),
        ("A=1\n" + "A=$A$A\n" * 60 + f"{PROGRAM} --tp $A", "a value that is too long"),
        ("server_args=ServerArgs(tp_size=8, a=" + "'\\" * 100_000, "cut short"),
        ("( " * 2000 + f"{PROGRAM} --tp 8" + " )" * 2000, "nested too deeply"),
        (f"args: &a0 [{PROGRAM}]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "limit of"),
        (f"containers:\n- args: {{{{ .Values.a }}}}\n  command: {PROGRAM}", "render the template first"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_and_oversized_input_is_refused(launch, text, problem):
    with pytest.raises(InputError, match=problem):
        launch(text)


VALUES = st.text(st.sampled_from("ab1 '\"$`\\;&|(){}*#=\u00e9"), min_size=1, max_size=8).filter(
    lambda value: value.strip(" =")  # The shell's grammar takes a bare == for an operator.
)


@given(st.dictionaries(st.from_regex(r"x[a-z]{1,4}", fullmatch=True), VALUES, min_size=1, max_size=4))
def test_any_quoted_value_comes_back_as_it_was(flags):
    words = [*PROGRAM.split(), *(word for name, value in flags.items() for word in (f"--{name}", value))]
    for text in (shlex.join(words), yaml.safe_dump({"containers": [{"command": words}]})):
        assert [command.flags for command in find_commands(text, {})] == [flags]


@given(st.sampled_from([*SAME_LAUNCH.values(), SGLANG_LOG]), st.integers(0, 400), st.integers(0, 9), VALUES)
def test_a_damaged_file_gives_commands_or_an_input_error(text, start, length, inserted):
    try:
        commands = find_commands(text[:start] + inserted + text[start + length :], {})
    except InputError:
        return
    assert all(command.framework.name == "sglang" and command.flags for command in commands)
