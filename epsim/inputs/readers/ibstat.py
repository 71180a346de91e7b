"""The ports of RDMA adapters, as `ibstat`, `ibstatus` and `ibv_devinfo` list them."""

import re
from dataclasses import dataclass, field

from epsim._util.errors import InputError
from epsim.inputs.readers.cluster_inventory import MAX_DEVICES, ClusterInventory, Port

START = re.compile(
    r"^[ \t>]*(?:CA '(?P<ibstat>[^'\n]+)'|Infiniband device '(?P<ibstatus>[^'\n]+)' port (?P<port>\d+)"
    r"|hca_id:[ \t]*(?P<ibv_devinfo>\S+))",
    re.MULTILINE,
)

_PORT = re.compile(r"\s*(?:Port (\d+):|port:\s*(\d+))\s*$")
_FIELD = re.compile(r"[\s>]*([A-Za-z_ ]{1,40}):\s*(\S.*?)\s*$")
_SYNONYMS = {
    "physical_state": "phys_state",
    "system_image_guid": "sys_image_guid",
    "ca_type": "vendor_part_id",
    "number_of_ports": "phys_port_cnt",
}
_STATES = re.compile(r"\b(?:port_)?(active|down|init|initializing|armed|nop|active_defer)\b", re.IGNORECASE)

Fields = dict[str, tuple[str, int]]
"""Each value with its line."""


@dataclass
class _Device:
    tool: str
    name: str
    line: int
    fields: Fields = field(default_factory=dict)
    ports: dict[str, Fields] = field(default_factory=dict)


def read_adapters(text: str) -> ClusterInventory:
    """Raises `InputError` for a listing that is cut, or that says two things of one port."""
    devices, ports = _devices(text), dict[tuple[str, str], Port]()
    for device in devices:
        stated = device.fields.get("phys_port_cnt", ("1", 0))[0]
        if not device.ports or (stated.isdecimal() and str(len(device.ports)) != stated):
            raise InputError(
                f"line {device.line}: {device.name} lists {len(device.ports)} of {stated:.9} ports; it is cut short"
            )
        for number, fields in device.ports.items():
            port = _port(device, device.fields | fields)
            ports[device.name, number] = _merged(ports.get((device.name, number), port), port, device.line)
    if len(ports) > 4 * MAX_DEVICES:
        raise InputError(f"the limit is {4 * MAX_DEVICES} ports in a host")
    notes = ["ibstat stopped with an ibpanic, so there may be more adapters"] * ("ibpanic:" in text)
    tools = tuple(dict.fromkeys(device.tool for device in devices))
    return ClusterInventory(formats=tools, ports=tuple(ports.values()), notes=tuple(notes))


def _devices(text: str) -> list[_Device]:
    devices: list[_Device] = []
    fields: Fields = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if start := START.match(line):
            tool = next(tool for tool in ("ibstat", "ibstatus", "ibv_devinfo") if start[tool])
            devices.append(device := _Device(tool, start[tool], number))
            fields = device.ports.setdefault(start["port"], {}) if start["port"] else device.fields
        elif devices and (port := _PORT.match(line)):
            fields = devices[-1].ports.setdefault(port[1] or port[2], {})
        elif pair := _FIELD.match(line[:200]):
            key = pair[1].strip().lower().replace(" ", "_")
            key = _SYNONYMS.get(key, key)
            if key == "link_layer" and not devices:
                raise InputError(f"line {number}: this port has no heading above it; the start is cut off")
            if key in ("state", "rate", "link_layer") and key in fields and devices:
                raise InputError(f"line {number}: a second {pair[1]} for one port; a heading is missing above it")
            fields.setdefault(key, (pair[2], number))
    return devices


def _port(device: _Device, fields: Fields) -> Port:
    def read(key: str, pattern: str | re.Pattern[str], *, needed: bool = False) -> str | None:
        value, line = fields.get(key, ("", max([device.line, *(line for _, line in fields.values())])))
        found = re.search(pattern, value)
        if needed and not found:
            what = f"{key} = {value!r:.40}, which is not known" if value else f"no {key}"
            raise InputError(f"line {line}: {device.name} has {what}; the listing is cut short or edited")
        return found[1] if found else None

    number = r"^(\d{1,4}(?:\.\d+)?)(?![\d,.])"
    active = (read("state", _STATES, needed=True) or "").lower() == "active"
    rate = read("rate", number, needed=active and device.tool != "ibv_devinfo")
    lanes, lane_gbit = read("active_width", number), read("active_speed", number)
    part_id = read("vendor_part_id", r"(\d{4,5})$")
    return Port(
        device=device.name,
        active=active,
        gbit=float(rate) if rate else float(lanes) * float(lane_gbit) if lanes and lane_gbit else None,
        link_layer=read("link_layer", r"^(InfiniBand|Ethernet|Unspecified|Unknown)$", needed=True),
        physical_state=read("phys_state", r"([A-Za-z_]+)"),
        card=read("sys_image_guid", r"(.+)") if device.tool != "ibstatus" else None,
        part_id=int(part_id) if part_id else None,
    )


def _merged(earlier: Port, later: Port, line: int) -> Port:
    """Two tools may list one port."""
    for key in ("active", "gbit", "link_layer"):
        if len({getattr(earlier, key), getattr(later, key)} - {None}) > 1:
            raise InputError(f"line {line}: {later.device} is listed again, and differently; keep one host's listing")
    return Port(**vars(later) | {key: value for key, value in vars(earlier).items() if value is not None})
