"""Twenty schemas. Each bounds its strings, numbers and lists, so that even a small model reaches the end."""

WORD = {"type": "string", "maxLength": 12}
COUNT = {"type": "integer", "minimum": 0, "maximum": 999}
FLAG = {"type": "boolean"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def several(item, least=0, most=3):
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


def formatted(name):
    return {"type": "string", "format": name}


SCHEMAS = {
    "flag": record(on=FLAG),
    "person": record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}),
    "optional": record(a=COUNT, b=WORD, c=FLAG) | {"required": ["b"]},
    "enum": record(unit={"enum": ["celsius", "fahrenheit", 3, None]}),
    "const": record(version={"const": {"major": 2, "tags": ["a", None]}}, ok=FLAG),
    "nullable": record(note={"type": ["string", "null"], "maxLength": 8}),
    "list": several(COUNT, 2, 5),
    "matrix": record(rows=several(several(COUNT, 2, 2), 1, 2)),
    "tuple": {"type": "array", "prefixItems": [WORD, COUNT, FLAG], "items": False, "minItems": 3},
    "nested": record(order=record(item=record(sku=WORD, count=COUNT), paid=FLAG)),
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2,4}$"}),
    "formats": record(day=formatted("date"), address=formatted("ipv4")),
    "uuid": record(id=formatted("uuid")),
    "multiple": record(step={"type": "integer", "exclusiveMinimum": -50, "maximum": 50, "multipleOf": 7}),
    "any of": record(value={"anyOf": [COUNT, several(FLAG), record(text=WORD)]}),
    "one of": {
        "oneOf": [record(kind={"const": "cat"}, lives=COUNT), record(kind={"const": "dog"}, good=FLAG)]
    },
    "all of": {"allOf": [{"type": "string", "minLength": 4}, {"maxLength": 6}]},
    "references": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=COUNT, y=COUNT)}},
    "recursive": record(tree={"$ref": "#/$defs/tree"})
    | {"$defs": {"tree": {"anyOf": [COUNT, several({"$ref": "#/$defs/tree"}, 0, 2)]}}},
    "awkward keys": record(**{"größe 🦉": COUNT, 'a "b"\\': {"enum": ["龘", "line\nbreak"]}}),
}
