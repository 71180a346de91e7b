"""Finds the launch lines in a shell script, with the variables and files that the script sets up for them.

Every branch that may apply is read, and what the branches set differently is unknown after them.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.inputs.launch.command import LaunchCommand, environment_after, framework_mention, read_command
from epsim.inputs.launch.shell_conditions import decide
from epsim.inputs.launch.shell_words import ShellVariable, ShellVariables, source_of
from epsim.inputs.launch.unknown_values import UnknownValue, find_unknown, show_unknown

MAX_COMMANDS = 32
_MAX_STATEMENTS, _MAX_WORD_CHARS = 50_000, 2**21
_FILE = "file "
"""A file that the script writes is kept as a variable, whose name is this and the file's base name."""
_PLACEHOLDER = re.compile(r"(?<!<)<([A-Za-z][\w./-]{0,40}(?: [\w./-]{1,40}){0,7})>")
_RUNS_ITS_ARGUMENT = re.compile(r"-[a-z]{0,4}c|--wrap|eval|ssh|pdsh|tmux")
_SETS_ONLY_PATHS = re.compile(r"activate|conda")
_SBATCH_NODES = re.compile(r"^#SBATCH +(?:--nodes[= ]|-N ?)(\d+)(?!\S)", re.MULTILINE)
_LOOPS = ("for_statement", "c_style_for_statement", "while_statement")


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


class ScriptReader:
    """Collects the launch lines of one script. `given` holds the user's values for variables."""

    def __init__(self, env: Mapping[str, str], given: Mapping[str, str], *, where: str = "") -> None:
        self.commands: list[LaunchCommand] = []
        self._variables, self._where = ShellVariables(env, given), where
        self._functions: dict[str, Node] = {}
        self._sees_environment = True
        self._previous: LaunchCommand | None = None
        self._num_statements = self._num_word_chars = 0
        self._first_line = 1

    def read_script(self, text: str, *, first_line: int = 1) -> None:
        """Raises `InputError` if a launch line is not valid shell."""
        # A space after a backslash is a slip of pasting, and <name> is a placeholder and not two redirections.
        text = re.sub(r"\\[ \t]+$", r"\\", text, flags=re.MULTILINE).rstrip().removesuffix("\\")
        text = _PLACEHOLDER.sub(lambda match: "${" + re.sub(r"\W", "_", match[1]) + "}", text)
        outer_line, self._first_line = self._first_line, first_line
        self._read(_parser().parse(text.encode(errors="replace") + b"\n").root_node)
        self._first_line = outer_line

    def read_file(self, text: str) -> None:
        """Reads a whole script. If it starts nothing, its functions are read as if it called them."""
        for value in _SBATCH_NODES.findall(text):
            for name in ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"):
                self._variables.assign(name, [value], exports=True)
        self.read_script(text)
        if text.startswith("#!") and (slip := re.search(r"^[^#\n]*\\[ \t]+$", text, re.MULTILINE)):
            line = text.count("\n", 0, slip.start()) + 1
            what = f"a space follows the backslash on line {line}"
            message = f"{what}. A shell ends the command there, and epsim reads on"
            for command in self.commands:
                command.slips.append(what)
                command.findings.append(
                    Finding(id="line-not-continued", severity="warning", message=message, fix="Remove it.")
                )
        for body in [] if self.commands else list(self._functions.values()):
            self._read_branches([[body]], may_skip=True)

    def read_words(self, words: Sequence[str], line: int = 1) -> None:
        """Reads one command that is already split into words."""
        is_mentioned = any(map(framework_mention().search, words))
        # A command that mentions a framework also gets a copy of the variables.
        self._num_word_chars += (
            sum(map(len, words)) + len(words) + (len(self._variables.by_name) if is_mentioned else 0)
        )
        if self._num_word_chars > _MAX_WORD_CHARS:
            raise InputError(f"the script's commands are longer than the limit of {_MAX_WORD_CHARS:,} characters")
        previous, self._previous = self._previous, None
        if previous and words and re.match(r"--\w", words[0]):
            previous.add_words(words)
            previous.assumed.append(f"line {line} continues the command, although a shell ends the command before it")
            self._previous = previous
        elif not is_mentioned:
            return
        elif (index := _index_of_script(words)) is not None:
            self._read_inner_script(words[:index], " ".join(words[index:]) if "eval" in words else words[index], line)
        elif command := read_command(list(words), self._variables.exported(), self._where or f"line {line}"):
            self._add(command)

    def _add(self, command: LaunchCommand) -> None:
        if len(self.commands) == MAX_COMMANDS:
            raise InputError(f"the file has more than {MAX_COMMANDS} launch lines; keep the ones to check")
        variables = self._variables
        files = {name: each for name, each in variables.by_name.items() if name.startswith(_FILE)}
        command.files = {name.removeprefix(_FILE): "\n".join(each.words) for name, each in files.items()}
        command.sees_environment &= self._sees_environment
        if defaults := [f"${name}" for name, default in variables.defaults_taken.items() if default]:
            command.assumed.append(f"these variables have the script's defaults: {', '.join(defaults)}")
        self.commands.append(command)
        self._previous = command

    def _read_inner_script(self, launcher: Sequence[str], script: str, line: int) -> None:
        """Reads the script in `bash -c`, `ssh` or `eval`, with the variables that the words before it pass on."""
        outer, num_commands = self._variables.exported(), len(self.commands)
        inner = environment_after(launcher, outer)
        with self._variables.branch([]):
            for name in outer.keys() | inner.keys():
                self._variables.assign(name, [inner[name]] if name in inner else [], exports=True)
            self.read_script(script, first_line=line)
        for command in self.commands[num_commands:]:
            command.launcher += " " + " ".join(launcher)

    def _read(self, node: Node) -> None:
        self._num_statements += 1
        if self._num_statements > _MAX_STATEMENTS:
            raise InputError(f"the script is longer than the limit of {_MAX_STATEMENTS:,} statements")
        children = node.named_children
        match node.type:
            case "command":
                self._read_command(node, [])
            case "redirected_statement":
                self._read_redirected(children[0], children[1:])
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                for child in children:
                    self._variables.assign(source_of(child), [])
            case "function_definition":
                self._functions[source_of(children[0])] = children[-1]
            case "if_statement":
                self._read_if(node)
            case "case_statement":
                self._read_case(children[0], [child for child in children if child.type == "case_item"])
            case "list" if _is_conditional(node):
                self._read(children[0])
                answer = decide(children[0], self._variables)
                if isinstance(answer, UnknownValue):
                    self._read_branches([children[1:]], may_skip=True, decided_by=answer.source)
                elif answer == any(child.type == "&&" for child in node.children):
                    self._read_all(children[1:])
            case "subshell":
                with self._variables.branch([]):
                    self._read_all(children)
            case kind if kind in _LOOPS:
                self._read_branches([children], may_skip=True)
            case _:
                self._read_all(children)

    def _read_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._read(node)

    def _read_if(self, statement: Node) -> None:
        """Reads the branches that may apply. Each starts with its condition, except that of `else`."""
        clauses = [child for child in statement.named_children if child.type in ("elif_clause", "else_clause")]
        possible, decided_by = [], ""
        answer: bool | UnknownValue = False
        for clause in (statement, *clauses):
            nodes = [child for child in clause.named_children if child not in clauses]
            answer = clause.type == "else_clause" or (bool(nodes) and decide(nodes[0], self._variables))
            if answer is not False:
                possible.append(nodes)
            if answer is True:
                break
            decided_by = decided_by or (answer.source if answer else "")
        self._read_branches(possible, may_skip=answer is not True, decided_by=decided_by)

    def _read_case(self, subject: Node, items: Sequence[Node]) -> None:
        value = self._variables.text_of(subject)
        if unknown := find_unknown(value):
            self._read_branches([[item] for item in items], may_skip=True, decided_by=unknown.source)
            return
        for item in items:
            patterns = (source_of(pattern).strip("\"'") for pattern in item.children_by_field_name("value"))
            if any(fnmatchcase(value, pattern) for pattern in patterns):
                self._read(item)
                return

    def _read_branches(self, branches: Sequence[Sequence[Node]], *, may_skip: bool, decided_by: str = "") -> None:
        if len(branches) == 1 and not may_skip:
            self._read_all(branches[0])
            return
        outcomes: list[dict[str, ShellVariable]] = [{}] if may_skip else []
        for nodes in branches:
            with self._variables.branch(outcomes):
                self._read_all(nodes)
        self._variables.merge(outcomes, decided_by)

    def _assign(self, node: Node, *, exports: bool = False) -> None:
        variables, value = self._variables, node.child_by_field_name("value")
        name = source_of(node.children[0])
        appends = any(child.type == "+=" for child in node.children)
        earlier = each.words if appends and (each := variables.get(name)) else ()
        if value and value.type == "array":
            words = [
                word for each in value.named_children if each.type != "comment" for word in variables.words_of(each)
            ]
            variables.assign(name, [*earlier, *words], is_array=True)
        else:
            variables.assign(name, [" ".join(earlier) + (variables.text_of(value) if value else "")], exports=exports)

    def _declare(self, node: Node) -> None:
        exports = node.children[0].type == "export" or any(source_of(child) == "-x" for child in node.children)
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child, exports=exports)
            elif exports:
                name, equals, value = self._variables.text_of(child).partition("=")
                earlier = self._variables.get(name)
                self._variables.assign(name, [value] if equals else earlier.words if earlier else [], exports=True)

    def _read_command(self, node: Node, more_arguments: Sequence[Node]) -> list[str]:
        """Reads a command, and returns its words."""
        variables, words = self._variables, []
        for child in (*node.named_children, *more_arguments):
            if child.type == "variable_assignment":
                value = child.child_by_field_name("value")
                words.append(f"{source_of(child.children[0])}={variables.text_of(value) if value else ''}")
            elif not child.type.endswith(("_redirect", "comment")):
                words += variables.words_of(child.children[0] if child.type == "command_name" else child)
        line, num_commands = self._first_line + node.start_point.row, len(self.commands)
        if words and words[0] in ("source", ".") and not _SETS_ONLY_PATHS.search(" ".join(words)):
            self._sees_environment = False
        if words and words[0] in self._functions:
            variables.assign("@", words[1:], is_array=True)
            for number, word in enumerate(words[1:], start=1):
                variables.assign(str(number), [word])
            body = self._functions.pop(words[0])  # A function that calls itself is read once.
            self._read(body)
            self._functions[words[0]] = body
            return words
        self.read_words(words, line)
        if len(self.commands) > num_commands and _is_broken(node):
            raise InputError(f"line {line}: the launch line is not valid shell; look for a quote that is not closed")
        return words

    def _read_redirected(self, body: Node, redirects: Sequence[Node]) -> None:
        """Reads a statement with redirections, which may write a file or hide more of its arguments."""
        heredoc = next((each for each in redirects if each.type == "heredoc_redirect"), None)
        nested = heredoc.named_children if heredoc else []
        files = [each for each in (*redirects, *nested) if each.type == "file_redirect"]
        destinations = [each.children_by_field_name("destination") for each in files]
        while body.type in ("list", "pipeline") and not _is_conditional(body):
            self._read_all(body.named_children[:-1])
            body = body.named_children[-1]
        if body.type != "command":
            self._read(body)
            return
        words = self._read_command(body, [word for each in destinations for word in each[1:]])
        text = self._heredoc_text(heredoc) if heredoc else _echoed_text(words)
        target = next(((each, names[0]) for each, names in zip(files, destinations, strict=True) if names), None)
        if text is not None and target:
            name = _FILE + PurePosixPath(self._variables.text_of(target[1])).name
            earlier = each.words if ">>" in source_of(target[0]) and (each := self._variables.get(name)) else ()
            self._variables.assign(name, [*earlier, *text.splitlines()], is_array=True)
        if heredoc and text and framework_mention().search(text):
            self._read_inner_script(words, text, self._first_line + heredoc.start_point.row + 1)

    def _heredoc_text(self, heredoc: Node) -> str:
        parts = {child.type: child for child in heredoc.named_children}
        if not (body := parts.get("heredoc_body")):
            return ""
        is_quoted = "heredoc_start" in parts and re.search(r"['\"\\]", source_of(parts["heredoc_start"]))
        # The grammar leaves out the indentation of the first line.
        indent = " " * body.start_point.column
        return indent + ((body.text or b"").decode(errors="replace") if is_quoted else self._variables.text_of(body))


def _index_of_script(words: Sequence[str]) -> int | None:
    """Returns the position of the word that is itself a script with a launch line, if a word before it runs it."""
    start = next((index for index, word in enumerate(words) if _RUNS_ITS_ARGUMENT.fullmatch(word)), None)
    if start is None:
        return None
    scripts = (index for index in range(start + 1, len(words)) if len(show_unknown(words[index]).split()) > 1)
    return next((index for index in scripts if framework_mention().search(words[index])), None)


def _is_conditional(node: Node) -> bool:
    """Returns whether a list runs its second part only on a test. `cd here && export A=1` is not such a list."""
    first = node.named_children[0]
    is_test = first.type == "test_command" or source_of(first).startswith("test ")
    return node.type == "list" and (is_test or any(child.type == "||" for child in node.children))


def _is_broken(command: Node) -> bool:
    following = command.next_sibling
    is_cut_off = following and following.is_error and following.start_point.row <= command.end_point.row + 1
    return command.has_error or bool(is_cut_off)


def _echoed_text(words: Sequence[str]) -> str | None:
    if not words or words[0] not in ("echo", "printf"):
        return None
    return " ".join(word for word in words[1:] if word not in ("-e", "-n")).replace("\\n", "\n")
