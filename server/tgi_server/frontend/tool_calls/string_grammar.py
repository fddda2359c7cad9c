"""JSON Schema's keywords for strings, as Lark terminals for text that has no escapes."""

import re

from llguidance import regex_to_lark

from tgi_server.frontend.answers.lark import any_of, literal
from tgi_server.frontend.tool_calls.parameters import Branch

_MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_MULTIPLE_OF_FOUR = "0[48]|[2468][048]|[13579][26]"
_DATE = f"([0-9]{{4}}-({_MONTH_AND_DAY})|([0-9]{{2}}({_MULTIPLE_OF_FOUR})|({_MULTIPLE_OF_FOUR})00)-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_HOUR_AND_MINUTE})"
_DURATION_TIME = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION_DATE = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"


def _ipv6_groups(limit: int, least: int = 1) -> str:
    return f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{least - 1},{limit - 1}}}" if limit else ""


_IPV6 = "|".join(
    [_ipv6_groups(8, 8), *(f"({_ipv6_groups(left)})?::({_ipv6_groups(7 - left)})?" for left in range(8))]
)
_URI_TEXT = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_REGEX_BY_FORMAT = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[({_IPV6})\])?{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)


def string_constraints(branch: Branch) -> list[str]:
    """Returns the terminal expressions that the string must all match."""
    constraints = [_regex(_REGEX_BY_FORMAT[name]) for name in branch.keywords("format")]
    constraints += map(_search, branch.keywords("pattern"))
    if (values := branch.values()) is not None:
        constraints.append(any_of(map(literal, values)))
    shortest, longest = (
        max(branch.keywords("minLength"), default=0),
        min(branch.keywords("maxLength"), default=None),
    )
    if shortest or longest is not None:
        constraints.append(_regex(f"(?s:.){{{int(shortest)},{'' if longest is None else int(longest)}}}"))
    return constraints


def _search(pattern: str) -> str:
    """Returns the expression for a text that contains a match, at each end that the pattern leaves open."""
    operators = _ESCAPE_OR_CLASS.sub("", pattern)
    return f"({'' if '^' in operators else 'TEXT'} {_regex(pattern)} {'' if '$' in operators else 'TEXT'})"


def _regex(pattern: str) -> str:
    return f"/(?u:{regex_to_lark(pattern, 'dw')})/"
