"""Reads --chat-template. The setting holds the text, so that every process and an artifact have the same."""

import os
import re
from pathlib import Path

import jinja2
from jinja2.ext import loopcontrols

# transformers' own tag, which only marks a part of the text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def parse_chat_template(value: str) -> str:
    """Returns the template in the file that `value` names, or else `value` itself. Raises a ValueError."""
    template, path = value, os.path.expanduser(value)
    if is_file := os.path.isfile(path):
        if path.lower().endswith(".json"):
            raise ValueError("expected a Jinja file; a JSON file goes in --tokenizer-config-path")
        try:
            template = Path(path).read_text("utf-8-sig")
        except OSError as error:
            raise ValueError(f"the file cannot be read ({error.strerror})") from None
        except UnicodeError:
            raise ValueError("the file is not in UTF-8; save it in that encoding") from None
    if "{{" not in template and "{%" not in template:
        raise ValueError("the file has no Jinja template" if is_file else "there is no such file")
    try:
        jinja2.Environment(extensions=[loopcontrols]).parse(_GENERATION_TAG.sub(r"\1with", template))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} is not valid Jinja ({error.message})") from None
    except RecursionError:
        raise ValueError("the template is nested too deeply") from None
    return template
