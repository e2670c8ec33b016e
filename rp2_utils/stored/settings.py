"""The options that decide a job's rows, in the normal form in which work is compared."""

import json
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeVar, get_args, get_type_hints, overload

import msgspec
from msgspec import Struct, structs

from rp2_utils.digests import digest_of

T = TypeVar("T")
_STEP, _VERSION, _AUTOMATIC = "step ", "version ", "auto-"


def plain_json(value: object) -> Any:
    """The value as it is after being stored: with dicts for structs, and lists for tuples."""
    return json.loads(json.dumps(msgspec.to_builtins(value)))


class StoredRule(Struct, frozen=True):
    name: str
    signal: str
    min: float | None
    max: float | None
    aggregate: str | None
    per: str | None
    null: str


class FilterRules(Struct, frozen=True):
    """A recipe's rules in each selected language, and the digests of its lists."""

    rules: dict[str, list[StoredRule]]
    lines: dict[str, list[StoredRule]]
    allow: str | None
    block: str | None

    def agrees_with(self, other: Self) -> bool:
        """Whether the two are the same in the languages that both have."""
        shared = self.rules.keys() & other.rules.keys()
        return (self.allow, self.block) == (other.allow, other.block) and all(
            (self.rules[name], self.lines.get(name)) == (other.rules[name], other.lines.get(name))
            for name in shared
        )


class InputDigests(Struct, frozen=True):
    """Digests of all that a user's step depends on. See `steps.step_inputs.StepInputs`."""

    code: str
    modules: dict[str, str]
    values: dict[str, str]
    files: dict[str, str]
    # The folders that the step lists, so that a new file in one is a change.
    folders: list[str]
    renewed: list[dict[str, str]]

    @property
    def digest(self) -> str:
        return digest_of(msgspec.to_builtins(self))


class StepDescription(Struct, frozen=True, omit_defaults=True):
    """What decides the results of a user's step."""

    kind: str
    code: str
    columns: list[str] | None
    batched: bool
    type: str | None
    # None if the user gave a version, and in a manifest, since these name the user's files.
    inputs: InputDigests | None = None

    @property
    def version(self) -> str:
        """What a user passes as `version=` to continue work that has this description."""
        return self.code.removeprefix(_VERSION)

    @property
    def has_automatic_version(self) -> bool:
        return self.version.startswith(_AUTOMATIC)

    def with_version(self, version: str) -> Self:
        return structs.replace(self, code=_VERSION + version)

    def with_inputs(self, inputs: InputDigests) -> Self:
        return structs.replace(self.with_version(_AUTOMATIC + inputs.digest), inputs=inputs)


# A step's position among the user's steps, and its description.
PlacedStep = tuple[int, StepDescription]


def step_key(name: str) -> str:
    """The key of a user's step among the settings, which is also how messages name it."""
    return _STEP + name


class Setting(Generic[T]):
    """On an instance this gives the value, and on the class the key."""

    def __init__(self, default: T) -> None:
        self._default = default

    def __set_name__(self, _: type, name: str) -> None:
        self._key = name

    @overload
    def __get__(self, settings: None, owner: type) -> str: ...
    @overload
    def __get__(self, settings: "Settings", owner: type) -> T: ...
    def __get__(self, settings: "Settings | None", owner: type) -> object:
        return self._key if settings is None else settings.get(self._key, self._default)


class Settings(dict[str, Any]):
    """Plain JSON, by the name of the option that a user sets.

    It is a dict and no struct, because each of the user's steps has a key of its own. Digests of it
    name stored work, so a key that is absent must not become null, nor the other way round.
    """

    shards: Setting[str] = Setting("")
    dedupe: Setting[bool | str] = Setting(False)
    # See `rules`.
    filter: Setting[Any] = Setting(None)
    columns: Setting[list[str]] = Setting([])
    # The digest of the export that is the source.
    parent: Setting[str] = Setting("")
    # These three start with the version of their definition.
    compute: Setting[list[int | str]] = Setting([])
    mask: Setting[list[int | str]] = Setting([])
    decontaminate: Setting[list[int | str] | str] = Setting([])
    word_lists: Setting[str | None] = Setting(None)
    # For each column that a classifier gives: its name, the SHA-256 of the model, and the label.
    score: Setting[list[tuple[str, str, str]]] = Setting([])
    exclude: Setting[list[str]] = Setting([])
    format: Setting[str] = Setting("")
    similarity: Setting[str | None] = Setting(None)
    # Absent unless rows are compared only within each snapshot.
    within: Setting[str | None] = Setting(None)
    validation: Setting[float] = Setting(0.0)
    split: Setting[str] = Setting("")
    tokenizer: Setting[str] = Setting("")
    # In an llmc build, this is the one token that comes before each document.
    eos_token: Setting[str] = Setting("")
    bos_token: Setting[str | None] = Setting(None)
    # The name that a nanotron build's files give their tokenizer. It may be a local path.
    tokenizer_name: Setting[str] = Setting("")
    doc_tokens: Setting[list[int | None]] = Setting([])
    tokens: Setting[int | None] = Setting(None)
    rows: Setting[int | None] = Setting(None)
    mix: Setting[list[tuple[str, float]]] = Setting([])
    # For each rule: its column, and the FROM and COUNT of each step.
    copies: Setting[list[tuple[str, list[tuple[str, float]]]]] = Setting([])
    spread: Setting[bool] = Setting(False)
    seed: Setting[int] = Setting(0)
    # Absent from an unfinished build that was given none, until its shards are drawn.
    file_size: Setting[int] = Setting(0)

    # It is there if the source is a mirror with no duplicates files.
    NO_DUPLICATES = "the source's duplicates files"

    @classmethod
    def of(cls, **settings: object) -> Self:
        assert settings.keys() <= _TYPES.keys()
        return cls(plain_json(settings))

    @classmethod
    def of_step(cls, name: str, step: PlacedStep) -> Self:
        return cls({step_key(name): plain_json(step)})

    @classmethod
    def without_duplicates_files(cls) -> Self:
        return cls({cls.NO_DUPLICATES: "absent"})

    @classmethod
    def checked(cls, stored: object) -> Self:
        """Raises msgspec.ValidationError for a value of the wrong form."""
        settings = cls(msgspec.convert(stored, dict[str, Any]))
        for key, value in settings.items():
            kind = PlacedStep if key.startswith(_STEP) else _TYPES.get(key, Any)
            msgspec.convert(value, FilterRules | None if key == cls.filter else kind)
        return settings

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return type(self)({**self, **other})

    def without(self, *keys: str) -> Self:
        return type(self)({key: value for key, value in self.items() if key not in keys})

    @property
    def rules(self) -> FilterRules | None:
        """None too if the filter is there only as a digest, as in a checkpoint."""
        return msgspec.convert(self.filter, FilterRules) if isinstance(self.filter, dict) else None

    @property
    def removes_lines(self) -> bool:
        return bool(self.rules and any(self.rules.lines.values()))

    @property
    def masks(self) -> list[str]:
        return list(map(str, self.mask[1:]))

    @property
    def compares_shards(self) -> bool:
        return self.dedupe == "selection" or bool(self.similarity)

    @property
    def can_grow(self) -> bool:
        """Whether an export can take more shards, and keep the rows that it has."""
        return bool(self.within) or not self.compares_shards

    @property
    def steps(self) -> dict[str, PlacedStep]:
        """The user's steps by name, but for those that are there only as digests."""
        return {
            key.removeprefix(_STEP): msgspec.convert(value, PlacedStep)
            for key, value in self.items()
            if key.startswith(_STEP) and isinstance(value, list | tuple)
        }

    def published(self) -> Self:
        """Without the names of the user's files. A step's version is a digest that covers them."""
        settings = self.without(Settings.tokenizer_name)
        for name, (place, step) in self.steps.items():
            settings.update(self.of_step(name, (place, structs.replace(step, inputs=None))))
        return settings

    def as_source(self) -> str:
        """The `parent` of work that is made from an export with these settings.

        It stays the same when the export grows, or is copied.
        """
        growing = (Settings.shards,) if self.can_grow else ()
        return digest_of(self.without(Settings.format, *growing))

    def digests(self) -> Self:
        """The short form in a checkpoint. An automatic version stays, for a refusal to name."""
        whole = {step_key(name) for name, one in self.steps.items() if one[1].has_automatic_version}
        return type(self)(
            {key: one if key in whole else digest_of(one) for key, one in self.items()}
        )

    def differences(self, now: "Settings") -> list[str]:
        """The keys that differ, without those that differ only as a consequence."""
        then, now = self.published(), now.published()
        changed = [key for key in now | then if then.get(key) != now.get(key)]
        # A recipe is described for the selected languages.
        if Settings.shards in changed and Settings.filter in changed:
            are_digests = isinstance(then.filter, str) and isinstance(now.filter, str)
            if are_digests or (then.rules and now.rules and then.rules.agrees_with(now.rules)):
                changed.remove(Settings.filter)
        return changed


_TYPES = {key: get_args(hint)[0] for key, hint in get_type_hints(Settings).items()}
