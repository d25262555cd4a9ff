"""Model files allow any text as a name. Expressions allow letters, digits and _, with no leading digit."""

from typing import Any


def replace_symbols(name: str) -> str:
    return "".join(character if f"_{character}".isidentifier() else "_" for character in name)


def make_identifier(name: str) -> str:
    identifier = replace_symbols(name)
    return identifier if not name or identifier.isidentifier() else f"_{identifier}"


def list_object_names(model: Any, owner: str) -> list[str]:
    """The distinct identifiers of each `joint`, `body` or `site`. An unnamed body or site has ""."""
    object_count = {"joint": model.njnt, "body": model.nbody, "site": model.nsite}[owner]
    originals = [getattr(model, owner)(index).name for index in range(object_count)]
    identifiers, used = [], set(originals)
    for index, original in enumerate(originals):
        identifier = make_identifier(original or (f"joint{index}" if owner == "joint" else ""))
        while identifier != original and identifier in used:
            identifier += "_"
        used.add(identifier)
        identifiers.append(identifier)
    return identifiers
