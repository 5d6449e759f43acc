"""What every config section shares: frozen, strict about keys, and aware of where its file lives."""

from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

LONGEST_TIME_S = 1e9
"""31 years. A longer time stands for "never" too, and would overflow the clocks of threads, NATS and torch."""


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        defer_build=True,
        ser_json_inf_nan="constants",  # TOML has both, and a free table such as `args` may hold them.
    )

    @field_validator("*", mode="before")
    @classmethod
    def _a_boolean_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        entries = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        flag = next((entry for entry in entries if isinstance(entry, bool)), None)
        if flag is not None and takes_numbers(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError(f"expected a number, not {str(flag).lower()}")
        return value

    @field_validator("*")
    @classmethod
    def _a_time_fits_every_clock(cls, value: Any, info: ValidationInfo) -> Any:
        is_time = isinstance(value, float) and str(info.field_name).endswith("_s")
        return min(value, LONGEST_TIME_S) if is_time else value


def takes_numbers(annotation: Any) -> bool:
    """Whether a key of this type holds nothing but numbers: one, or a tuple or a table of them."""
    members = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return takes_numbers(members[0])
    if get_origin(annotation) is dict:
        return takes_numbers(members[1])
    if members:
        return all(takes_numbers(member) for member in members if member not in (type(None), ...))
    return annotation in (int, float)


def refuse_moved(table: Any, section: str, moved: dict[str, str]) -> Any:
    """For keys that people look for in `section`, name the one to use."""
    for key, instead in moved.items():
        if isinstance(table, dict) and key in table:
            raise ValueError(f"there is no {section}.{key}; set {instead}")
    return table


def locate(name: str | Path, info: ValidationInfo) -> Path | None:
    """The absolute path of `name`, looked for beside the config file and then in the working directory."""
    bases = [info.context["base"]] if info.context else []
    try:
        path = Path(name).expanduser()
        return next(((base / path).resolve() for base in [*bases, Path.cwd()] if (base / path).exists()), None)
    except (OSError, RuntimeError) as error:  # The latter is for `~nobody`, and for a loop of links.
        raise ValueError(f"cannot look for {name!s:.200}: {getattr(error, 'strerror', error)}") from None


def _anchor(path: Path, info: ValidationInfo) -> Path:
    # A file that is missing is reported by whoever needs it: a recording must stay readable without its inputs.
    return locate(path, info) or ((info.context["base"] if info.context else Path.cwd()) / path.expanduser())


def anchor_script(name: str, info: ValidationInfo) -> str:
    return str(_anchor(Path(name), info)) if name.endswith(".py") else name


def _anchor_code(name: str, info: ValidationInfo) -> str:
    source, colon, attribute = name.rpartition(":")
    return anchor_script(source, info) + colon + attribute


def _anchor_program(name: str, info: ValidationInfo) -> str:
    """Make a program's path absolute. Links are kept, since a virtual environment's interpreter is one."""
    path = Path(name)
    return str(_anchor(path.parent, info) / path.name) if "/" in name else name


Program = Annotated[str, AfterValidator(_anchor_program)]
"""A path, or a name on `PATH`."""
InputPath = Annotated[Path, AfterValidator(_anchor)]
CodeName = Annotated[str, AfterValidator(_anchor_code)]
"""A built-in's name, `module:name` or `path/to/file.py:name`."""
Port = Annotated[int, Field(ge=0, le=65535)]
PerNode = Annotated[int, Field(gt=0, le=1024)]
"""A number of processes on one machine."""
PerCluster = Annotated[int, Field(gt=0, le=16384)]
"""A number of nodes, GPUs or processes in a whole run."""
