"""Accounts for every key of a settings file, so that none changes a result unnoticed."""

from dataclasses import dataclass

from graphbuilder.checkpoint.config import Config


@dataclass(frozen=True)
class Keys:
    """The keys that one kind of file may have, as words separated by spaces.

    `honoured` keys are read, or follow from the tensors' shapes. `harmless` ones cannot change a result.
    `refused` ones would change it in a way that we do not follow, so they must be off.
    """

    honoured: str = ""
    harmless: str = ""
    refused: str = ""

    def __add__(self, other: "Keys") -> "Keys":
        return Keys(
            f"{self.honoured} {other.honoured}",
            f"{self.harmless} {other.harmless}",
            f"{self.refused} {other.refused}",
        )

    @property
    def listed(self) -> set[str]:
        return {*self.honoured.split(), *self.harmless.split(), *self.refused.split()}

    def check(self, config: Config, where: str, notes: list[str]) -> None:
        """Refuses a refused key that is set, and adds a note for the keys that are in no list."""
        config.refuse(*self.refused.split())
        if unknown := sorted(filter(config.has, config.values.keys() - self.listed)):
            notes.append(
                f"{where} has keys that we do not know, and that were ignored: {', '.join(unknown):.300}"
            )
