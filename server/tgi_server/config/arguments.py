"""Reads flags or Python values into a Config. Environment variables fill in what they leave unset."""

import argparse
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import NODEFAULT, inspect

from tgi_server.config.compatibility import check_compatibility
from tgi_server.config.config import GROUPS, SETTINGS, Config, Setting, flag_name, settings_tagged
from tgi_server.config.config_file import read_config_file
from tgi_server.config.environment import HUB_TOKEN_NAMES
from tgi_server.config.groups import Tag
from tgi_server.config.logs import configure_logging, hide_in_logs
from tgi_server.config.parallel import visible_cards
from tgi_server.config.parsers import (
    BOOLEANS,
    is_repeatable,
    parse_hostname_variable,
    parse_secret,
    parse_setting,
    value_type,
)
from tgi_server.config.tgi_options import OTHER_FLAGS, OTHER_VARIABLES, OtherOption
from tgi_server.config.vllm_options import ALIASES, VALUES, VLLM_FLAGS
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_QUOTED_CHARACTERS = 500
_SWITCH: dict[str, Any] = {"nargs": "?", "const": "true"}
_MANY_WORDS: dict[str, Any] = {"nargs": "+", "action": "extend"}
# What the help calls a value, by how the setting's name ends.
_METAVARS = {
    "MODEL": ("model_id", "_model", "tokenizer_override"),
    "FOLDER": ("_dir", "_cache", "cache_override"),
    "FILE": ("_file", "config_path", "chat_template"),
    "JSON": ("config_override", "_kwargs"),
    "LIST": ("_buckets", "_ids", "_adapters"),
    "NAME": ("name",),
    "ADDRESS": ("_address", "_endpoint", "_origin"),
    "KEY": ("_key",),
}
# Every flag that `add_flags` declares, with the option that it is a name for.
_FLAG_OPTIONS = {
    **{name: name for name, setting in SETTINGS.items() if Tag.NO_FLAG not in setting.option.tags},
    **{name: name for name in OTHER_FLAGS | VLLM_FLAGS},
    **{name: alias.setting for name, alias in ALIASES.items()},
    "max_input_length": "max_input_tokens",
}


class Settings(NamedTuple):
    """A configuration, and the notes to log about it once logging is set up."""

    config: Config
    notes: list[str]


class _Input(NamedTuple):
    source: str  # the flag or the variable, as the user spelled it
    value: Any
    convert: Callable[[Any], Any] = lambda value: value  # an alias's


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each setting that has one, under a heading for its group."""
    parser.allow_abbrev = False
    parser.epilog = (
        "Each flag in a group is also a variable, in capitals with underscores: MAX_TOTAL_TOKENS=2048. "
        "vLLM's names for flags are not. A flag wins over the --config file, and the file over a variable."
    )
    text = "YAML file of the flags in the groups below, with lines such as `max-total-tokens: 2048`"
    parser.add_argument("--config", metavar="FILE", help=text)
    for group_name, group in GROUPS.items():
        settings = [setting for setting in SETTINGS.values() if setting.group == group_name]
        if with_flags := [setting for setting in settings if Tag.NO_FLAG not in setting.option.tags]:
            section = parser.add_argument_group(group_name, group.__doc__)
            for setting in with_flags:
                flags = filter(None, [flag_name(setting.name), setting.option.short_flag])
                section.add_argument(*flags, **_argparse_options(setting))
    parser.add_argument("--max-input-length", help=argparse.SUPPRESS)
    for name, alias in ALIASES.items():
        options = _SWITCH if alias.is_switch else _MANY_WORDS if name == "lora_modules" else {}
        flags = filter(None, [flag_name(name), alias.short_flag])
        parser.add_argument(*flags, help=argparse.SUPPRESS, **options)
    for name, option in (OTHER_FLAGS | VLLM_FLAGS).items():
        parser.add_argument(flag_name(name), help=argparse.SUPPRESS, **_SWITCH if option.is_switch else {})


def _argparse_options(setting: Setting) -> dict[str, Any]:
    kind = value_type(setting)
    options: dict[str, Any] = {"help": setting.option.help, "metavar": _metavar(setting.name)}
    if setting.default not in (None, False, (), NODEFAULT):
        options["help"] += f" (default: {str(setting.default).lower()})"
    if aliases := [flag_name(name) for name in _aliases(setting.name) if name != "cache_dir"]:
        options["help"] += f"; vLLM's {', '.join(aliases)}"
    if Tag.MANY_WORDS in setting.option.tags:
        options |= _MANY_WORDS
    elif is_repeatable(setting):
        options["action"] = "append"
    elif isinstance(kind, inspect.BoolType):
        options |= _SWITCH | {"metavar": "true|false"}
    elif isinstance(kind, inspect.LiteralType):
        options["metavar"] = "|".join(map(str, kind.values))
    elif isinstance(kind, inspect.IntType | inspect.FloatType):
        options["metavar"] = "N"
    return options


def _metavar(setting: str) -> str:
    return next((metavar for metavar, ends in _METAVARS.items() if setting.endswith(ends)), "TEXT")


def _aliases(setting: str) -> list[str]:
    return [name for name, alias in ALIASES.items() if setting in alias.converters]


def configure(flags: argparse.Namespace, variables: Mapping[str, str]) -> Config:
    """Reads the settings, sets up logging by them and logs their notes. Every command starts with this."""
    start_logging(flags, variables)
    start_logging(flags := with_config_file(flags), variables)  # the file may ask for JSON
    config, notes = read_settings(flags, variables)
    configure_logging(config.observability.log_level, config.observability.json_output)
    hide_in_logs(*config.server.api_key)
    for note in notes:
        logger.info("%s", note)
    return config


def start_logging(flags: argparse.Namespace, variables: Mapping[str, str]) -> None:
    """Sets up logging before the settings are read, so that an error in them follows --json-output too."""
    text = getattr(flags, "json_output", None) or variables.get("JSON_OUTPUT", "")
    configure_logging(json_output=BOOLEANS.get(str(text).lower(), False))
    logging.captureWarnings(True)


def read_settings(flags: argparse.Namespace, variables: Mapping[str, str]) -> Settings:
    """Reads a command line that `add_flags` has declared."""
    return _read(vars(with_config_file(flags)), variables)


def with_config_file(flags: argparse.Namespace) -> argparse.Namespace:
    """Returns the flags, with those of the --config file that the command line gives under no name."""
    arguments = dict(vars(flags))
    if (path := arguments.pop("config", None)) is None:
        return flags
    given = {option for name, option in _FLAG_OPTIONS.items() if arguments.get(name) is not None}
    for name, value, source in read_config_file(path, _FLAG_OPTIONS):
        if (option := _FLAG_OPTIONS[name]) in given:
            continue
        if setting := SETTINGS.get(option):
            if isinstance(value, list) and not is_repeatable(setting):
                raise ConfigError(f"{source} cannot be a list: give one value.")
            # It is checked here, so that an error gives its line.
            found = _Input(source, value)
            _parse(setting, found._replace(convert=ALIASES[name].convert) if name in ALIASES else found)
        arguments[name] = value
    return argparse.Namespace(**arguments)


def read_values(values: Mapping[str, Any], variables: Mapping[str, str]) -> Config:
    """Reads settings that a program gives by name, with the checks and the errors of the flags.

    A name may be vLLM's. A value is the flag's text or its natural Python form: a number, a bool, a path,
    a torch dtype or a sequence, in which a bucket may be a (size, blocks) pair. `lora_adapters` and the JSON
    settings also take a mapping. None and an empty collection leave a setting unset.
    """

    def is_empty(value: Any) -> bool:
        return isinstance(value, list | tuple | Mapping) and not value

    return _read({name: value for name, value in values.items() if not is_empty(value)}, variables).config


def _read(arguments: Mapping[str, Any], variables: Mapping[str, str]) -> Settings:
    values: dict[str, Any] = {}
    notes = []
    for name, setting in SETTINGS.items():
        first_source = None
        for found in _find(name, arguments, variables):
            if found.source == "PROMETHEUS_PORT" and found.value.startswith("tcp://"):
                notes.append("PROMETHEUS_PORT has no effect: Kubernetes set it, for a service of that name.")
            elif (value := _parse(setting, found)) is not None:
                first_source = first_source or found.source
                if values.setdefault(name, value) != value:
                    raise ConfigError(
                        f"{first_source} and {found.source} are one setting: give only the first."
                    )
    if "model_id" not in values:
        raise ConfigError("No model was named: give --model-id, a Hub id or a local folder.")
    if values.get("warmup_enabled") is False:
        values.setdefault("warmup", "off")
    if "aip_http_port" in values:
        values["port"] = values["aip_http_port"]
    if "otlp_service_name" in values and "otlp_endpoint" not in values:
        notes.append("--otlp-service-name has no effect: without --otlp-endpoint, no traces are sent.")
    _check_hub_tokens(variables)
    config = _with_shard_count(Config.from_settings(**values))
    check_compatibility(config)
    return Settings(config, [*notes, *_check_other_options(arguments, variables)])


def _find(name: str, arguments: Mapping[str, Any], variables: Mapping[str, str]) -> list[_Input]:
    """Returns an option's flags under all its names, or else its variables."""
    names = [name, *filter(None, [SETTINGS[name].option.older_name if name in SETTINGS else None])]
    flags = [_Input(flag_name(each), arguments.get(each)) for each in names]
    flags += [
        _Input(flag_name(each), arguments.get(each), ALIASES[each].converters[name])
        for each in _aliases(name)
    ]
    # ENV is the shell's own variable, so TGI's --env has none.
    in_capitals = [] if name == "env" or name in VLLM_FLAGS else map(str.upper, names)
    return [each for each in flags if each.value is not None] or [
        _Input(each, variables[each]) for each in in_capitals if each in variables
    ]


def _parse(setting: Setting, given: _Input) -> Any:
    """Returns the setting's value, or None if the input leaves it unset, as vLLM's `auto` does."""
    source, value, convert = given
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    try:
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise ValueError("expected text in UTF-8")
        value = VALUES.get(setting.name, {}).get(text.strip().lower(), convert(value))
        if value is None:
            return None
        return parse_hostname_variable(value) if source == "HOSTNAME" else parse_setting(setting, value)
    except ValueError as error:
        quoted = "used" if Tag.SECRET in setting.option.tags else repr(text[:_QUOTED_CHARACTERS])
        raise ConfigError(f"{source} cannot be {quoted}: {error}.") from None


def variable_names() -> list[str]:
    """Returns the environment variables of the settings that have no flag."""
    return [name.upper() for name in settings_tagged(Tag.NO_FLAG)]


def _with_shard_count(config: Config) -> Config:
    """Turns --sharded true into a --num-shard that uses all the cards."""
    parallel = config.parallel
    if not parallel.sharded or parallel.num_shard is not None:
        return config
    cards = 0 if parallel.ray_address else len(visible_cards(config, config.platform.device))
    count = cards // (parallel.pipeline_parallel_size * parallel.data_parallel_size)
    if count < 2:
        raise ConfigError(
            f"--sharded cannot be honoured: {cards} cards are too few for tensor parallelism. "
            "Give --num-shard."
        )
    return config.with_settings(num_shard=count)


def _check_hub_tokens(variables: Mapping[str, str]) -> None:
    """Refuses a malformed token here, because the HTTP client's own error would quote it."""
    for name in filter(variables.__contains__, HUB_TOKEN_NAMES):
        try:
            parse_secret(variables[name])
        except ValueError as error:
            raise ConfigError(f"{name} cannot be used: {error}.") from None


def _check_other_options(arguments: Mapping[str, Any], variables: Mapping[str, str]) -> Iterator[str]:
    """Refuses TGI's and vLLM's unsupported options, and yields a note for each reason to ignore some."""
    options, ignored = OTHER_FLAGS | OTHER_VARIABLES | VLLM_FLAGS, dict[str, list[str]]()
    for name, option in options.items():
        for found in _find(name, arguments, variables):
            if not _asks_for_something(option, str(found.value).lower()):
                continue
            if option.refused:
                raise ConfigError(f"{found.source} cannot be honoured: {option.reason}. Remove it.")
            ignored.setdefault(option.reason, []).append(found.source)
    for name in sorted(variables):
        if name.startswith("VLLM_") and name.lower() not in options:
            ignored.setdefault("docs/moving-from-vllm-gaudi.md lists what applies instead", []).append(name)
    for reason, sources in ignored.items():
        yield f"{', '.join(sources)} {'have' if sources[1:] else 'has'} no effect: {reason}."


def _asks_for_something(option: OtherOption, text: str) -> bool:
    return text not in option.neutral and not (option.is_switch and BOOLEANS.get(text) is False)
