"""Reads the state, rate and link layer of a host's RDMA ports from `ibstat`, `ibstatus` or `ibv_devinfo` output."""

import re
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from epsim._util.errors import InputError
from epsim.inputs.readers import nic_kinds
from epsim.inputs.readers.cluster_inventory import MAX_DEVICES, ClusterInventory, NicPort

# The group that captures the device's name is named after the tool that prints that heading.
DEVICE_HEADING = re.compile(
    r"^[ \t>]*(?:"
    r"(?:CA|iWARP RNIC|\?\?\?) '(?P<ibstat>[^'\n]+)'"  # Matches: CA 'mlx5_0'. ibstat prints ??? for EFA.
    r"|Infiniband device '(?P<ibstatus>[^'\n]+)' port (?P<port>\d+)"  # Matches: Infiniband device 'mlx5_0' port 1
    r"|hca_id:[ \t]*(?P<ibv_devinfo>\S+)"  # Matches: hca_id: mlx5_0
    r")",
    re.MULTILINE,
)
# Matches "Port 1:" from ibstat and "port: 1" from ibv_devinfo.
_PORT_HEADING = re.compile(r"\s*(?:Port (\d+):|port:\s*(\d+))\s*$")
# Matches: Link layer: InfiniBand
_FIELD = re.compile(r"[\s>]*(?P<key>[A-Za-z_ ]{1,40}):\s*(?P<value>\S.*?)\s*$")

# These search a field's value, and their first group is the result.
# Finds the state in "Active", "4: ACTIVE" and "PORT_ACTIVE (4)".
_STATE = re.compile(r"\b(?:port_)?(active|down|init|initializing|armed|nop|active_defer)\b", re.IGNORECASE)
# Finds 400 in "400 Gb/sec (4X NDR)". It rejects "2,5", which would otherwise be misread as 2.
_LEADING_NUMBER = re.compile(r"^(\d{1,4}(?:\.\d+)?)(?![\d,.])")
# Finds 4129 in "MT4129".
_PART_NUMBER = re.compile(r"^(?:MT)?(\d{4,5})$")
_VENDOR_ID = re.compile(r"^(0x[\da-fA-F]{1,6})$")
# Finds LinkUp in "5: LinkUp".
_FIRST_WORD = re.compile(r"([A-Za-z_]+)")
_LINK_LAYER = re.compile(r"^(InfiniBand|Ethernet|Unspecified|Unknown)$")
_WHOLE_VALUE = re.compile(r"(.+)")

# Maps ibstat's keys to those that ibv_devinfo uses for the same fields.
_KEY_ALIASES = {
    "physical_state": "phys_state",
    "system_image_guid": "sys_image_guid",
    "iwarp_rnic_type": "ca_type",
    "number_of_ports": "phys_port_cnt",
}
_MAX_PORTS = 4 * MAX_DEVICES

_Fields = dict[str, tuple[str, int]]
"""The value and line number of each field, by key."""


@dataclass
class _ListedDevice:
    """The lines under one device heading. `ibstatus` prints such a heading for every port."""

    tool: str
    name: str
    line_number: int
    is_iwarp: bool
    fields: _Fields = field(default_factory=dict)
    ports: dict[str, _Fields] = field(default_factory=dict)


def read_port_listing(text: str) -> ClusterInventory:
    """Returns the listed ports. Raises `InputError` if the listing is cut short or contradicts itself about a port."""
    # Each of the three tools may list a port. Counting first refuses an oversized listing without parsing it.
    if next(islice(DEVICE_HEADING.finditer(text), 3 * _MAX_PORTS, None), None):
        raise InputError(f"the limit is {_MAX_PORTS} ports per host")
    devices = _parse_devices(text)
    ports: dict[tuple[str, str], NicPort] = {}
    for device in devices:
        stated_ports = device.fields.get("phys_port_cnt", ("1", 0))[0]
        if not device.ports or (stated_ports.isdecimal() and str(len(device.ports)) != stated_ports):
            raise InputError(
                f"line {device.line_number}: {device.name} lists {len(device.ports)} of {stated_ports:.9} ports; "
                "the listing is cut short"
            )
        for port_number, fields in device.ports.items():
            port, key = _build_port(device, device.fields | fields), (device.name, port_number)
            ports[key] = _merge_ports(ports.get(key, port), port, device.line_number)
    if len(ports) > _MAX_PORTS:
        raise InputError(f"the limit is {_MAX_PORTS} ports per host")
    notes = ("ibstat stopped with an ibpanic, so the host may have more NICs",) if "ibpanic:" in text else ()
    tools = tuple(dict.fromkeys(device.tool for device in devices))
    return ClusterInventory(formats=tools, ports=tuple(ports.values()), notes=notes)


def _parse_devices(text: str) -> list[_ListedDevice]:
    devices: list[_ListedDevice] = []
    fields: _Fields = {}  # This refers to the fields of the latest device or port heading.
    for line_number, line in enumerate(text.split("\n"), start=1):
        if heading := DEVICE_HEADING.match(line):
            tool = next(tool for tool in ("ibstat", "ibstatus", "ibv_devinfo") if heading[tool])
            devices.append(device := _ListedDevice(tool, heading[tool], line_number, is_iwarp="iWARP" in heading[0]))
            fields = device.ports.setdefault(heading["port"], {}) if heading["port"] else device.fields
        elif devices and (port := _PORT_HEADING.match(line)):
            fields = devices[-1].ports.setdefault(port[1] or port[2], {})
        elif match := _FIELD.match(line[:200]):
            key = match["key"].strip().lower().replace(" ", "_")
            key = _KEY_ALIASES.get(key, key)
            if key == "link_layer" and not devices:
                raise InputError(f"line {line_number}: this port has no heading above it; the start is cut off")
            if key in ("state", "rate", "link_layer") and key in fields and devices:
                raise InputError(
                    f"line {line_number}: one port has a second {match['key']}; a heading is missing above this line"
                )
            fields.setdefault(key, (match["value"], line_number))
    return devices


def _build_port(device: _ListedDevice, fields: _Fields) -> NicPort:
    last_line_number = max([device.line_number, *(line_number for _, line_number in fields.values())])

    def extract(key: str, pattern: re.Pattern[str], *, required: bool = False) -> str | None:
        value, line_number = fields.get(key, ("", last_line_number))
        match = pattern.search(value)
        if required and not match:
            problem = f"{key} = {value!r:.40}, which is not a known value" if value else f"no {key}"
            raise InputError(f"line {line_number}: {device.name} has {problem}; the listing is cut short or edited")
        return match[1] if match else None

    active = (extract("state", _STATE, required=True) or "").lower() == "active"
    # ibv_devinfo prints no rate. With -v it prints the number of lanes and the rate per lane.
    gbit = extract("rate", _LEADING_NUMBER, required=active and device.tool != "ibv_devinfo")
    lanes, lane_gbit = extract("active_width", _LEADING_NUMBER), extract("active_speed", _LEADING_NUMBER)
    part_id = extract("vendor_part_id", _PART_NUMBER) or extract("ca_type", _PART_NUMBER)
    vendor_id, transport = extract("vendor_id", _VENDOR_ID), extract("transport", _FIRST_WORD)
    link_layer = extract("link_layer", _LINK_LAYER, required=True)
    is_iwarp = transport == "iWARP" or device.is_iwarp
    return NicPort(
        device=device.name,
        active=active,
        gbit=(float(gbit) if gbit else float(lanes or 0) * float(lane_gbit or 0)) or None,
        link_layer="Unspecified" if transport == "unspecified" else link_layer,
        physical_state=extract("phys_state", _FIRST_WORD),
        card=extract("sys_image_guid", _WHOLE_VALUE) if device.tool != "ibstatus" else None,
        part_id=int(part_id) if part_id else None,
        vendor_id=int(vendor_id, 16) if vendor_id else None,
        card_type=extract("ca_type", _WHOLE_VALUE) or ("iWARP" if is_iwarp else None),
    )


def _merge_ports(earlier: NicPort, later: NicPort, line_number: int) -> NicPort:
    """Joins what two tools say about the same port. Raises `InputError` if they disagree."""
    for fact in (attrgetter("active"), attrgetter("gbit"), nic_kinds.link_layer):
        if len({fact(earlier), fact(later)} - {None}) > 1:
            raise InputError(
                f"line {line_number}: {later.device} is listed again with different values; "
                "keep the listing of only one host"
            )
    return NicPort(**vars(later) | {key: value for key, value in vars(earlier).items() if value is not None})
