"""Units and times of day. A unit may be left out, but two that are given must be the same. None is converted."""

import re

# The first spelling of each is the one that is compared.
_SPELLINGS = """
    mm millimeter millimetre 毫米; cm centimeter centimetre 厘米; m meter metre 米; km kilometer kilometre 千米 公里;
    nm nanometer nanometre; μm µm micrometer micrometre; inch inches; ft foot feet; yd yard; mi mile; ha hectare; acre;
    mg milligram; g gram 克; kg kilogram 千克; lb lbs pound; oz ounce; ton tonne; mol mole;
    ml mL milliliter millilitre; L liter litre; gal gallon; ms millisecond; s sec second 秒; min mins minute 分钟;
    h hr hrs hour 小时; day 天; week; month; yr year; km/h kph kmph; mph mi/h; m/s; Hz hertz; kHz; MHz; GHz;
    ° deg degree 度; rad radian; °C ℃ celsius; °F ℉ fahrenheit; K kelvin; % percent; dollar USD; cent ¢; euro € EUR;
    N newton; kN; J joule; kJ; W watt; kW; V volt; mV; mA; Ω ohm; Pa pascal; kPa; MPa; KB; MB; GB; TB;
    am AM a.m. A.M. a.m A.M; pm PM p.m. P.M. p.m P.M; unit
"""
_UNITS = {
    spelling: names[0]
    for names in map(str.split, _SPELLINGS.split(";"))
    for name in names
    for spelling in (
        (name, f"{name}s", name.title(), f"{name.title()}s") if len(name) > 2 and name.islower() else (name,)
    )
}
_NAME = "|".join(map(re.escape, sorted(_UNITS, key=len, reverse=True)))
_POWER = r"\^\{?[23]\}?|[²³]|[23](?!\d)| squared| cubed"
UNIT = re.compile(
    rf" ?(?:(?:°|degrees?) (?=[CF]\b|[Cc]elsius|[Ff]ahrenheit))?(?:(?P<kind>square|sq\.?|cubic) )?(?P<name>{_NAME}"
    r"|(?<=° )[CF]"
    rf"|(?<=degrees )[CF]|(?<=square )in|(?<=sq )in|in(?=\.|\^|[²³]|\Z))(?P<power>{_POWER})?"
    rf"(?:(?: ?/ ?| per )(?P<per>{_NAME})(?P<per_power>{_POWER})?)?(?![A-Za-z])"
)
_DEGREE = re.compile(r" ?\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree|º")
CLOCK = r"\d{1,2}:[0-5]\d(?::[0-5]\d)?(?!\d)"


def with_degree_sign(text: str) -> str:
    return _DEGREE.sub("°", text)


def unit_at(text: str, start: int) -> tuple[str, int]:
    """The unit that stands at an offset, in its one spelling or else empty, and where it ends."""
    match = UNIT.match(text, start)
    if not match:
        return "", start
    name = {"C": "°C", "F": "°F", "in": "inch"}.get(match["name"]) or _UNITS[match["name"]]
    unit = name + _power(match["kind"] or match["power"])
    if match["per"]:
        unit += f"/{_UNITS[match['per']]}{_power(match['per_power'])}"
    return "" if name == "unit" else _UNITS.get(unit, unit), match.end()


def _power(text: str | None) -> str:
    return "" if not text else "^3" if re.search("3|³|cub", text) else "^2"


def units_agree(one: str, other: str) -> bool:
    return not one or not other or one == other or {one, other} in ({"°", "°C"}, {"°", "°F"})


def same_time(one: str, one_unit: str, other: str, other_unit: str) -> bool:
    """Whether two clock readings, each with "am", "pm" or nothing, agree: 3:45 pm is 3:45, and is 15:45."""

    def readings(clock: str, half: str) -> set[tuple[int, ...]]:
        hour, *rest = map(int, clock.split(":"))
        return {(hour, *rest), (hour % 12 + 12 * (half == "pm") if half in ("am", "pm") else hour, *rest)}

    clocks = re.fullmatch(CLOCK, one) and re.fullmatch(CLOCK, other)
    return bool(clocks and units_agree(one_unit, other_unit) and readings(one, one_unit) & readings(other, other_unit))
