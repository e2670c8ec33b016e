"""The files of a model's repository on the Hub, through `huggingface_hub` and its cache."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rp2_utils.errors import UsageError


@dataclass(frozen=True)
class HubRepository:
    # For messages: what it holds, how the user named that, and what else they could give.
    holds: str
    given: str
    name: str
    revision: str | None
    other_ways: str

    def file(self, file: str) -> Path | None:
        """The cached path of one of its files, or None if it has no such file."""
        import huggingface_hub
        from huggingface_hub import utils

        name, revision = self.name, self.revision
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
        except utils.LocalEntryNotFoundError as error:
            # Offline, only the cache can say whether the Hub lacks the file.
            if huggingface_hub.try_to_load_from_cache(name, file, revision=revision):
                return None
            # Its own text blames the connection, even for a 403.
            raise self._refusal(error.__cause__ or error, file) from None
        except utils.EntryNotFoundError:
            return None
        except Exception as error:  # its errors derive from those of whichever HTTP client it uses
            raise self._refusal(error, file) from None

    def file_names(self) -> list[str]:
        """Offline, these are the files that the cache has."""
        import huggingface_hub
        from huggingface_hub import utils

        try:
            return list(huggingface_hub.list_repo_files(self.name, revision=self.revision))
        except Exception as error:
            if not isinstance(error, utils.RepositoryNotFoundError | utils.RevisionNotFoundError):
                with suppress(OSError, ValueError):
                    root = Path(
                        huggingface_hub.snapshot_download(
                            self.name, revision=self.revision, local_files_only=True
                        )
                    )
                    return [path.relative_to(root).as_posix() for path in root.rglob("*")]
            raise self._refusal(error, "list of files") from None

    def _refusal(self, error: BaseException, wanted: str) -> UsageError:
        from huggingface_hub import utils

        if isinstance(error, utils.GatedRepoError):
            return UsageError(
                f"{self.holds} {self.name} is gated. Ask for access on its page on the Hub, and "
                "set HF_TOKEN to a token of that account which may read gated repositories."
            )
        if isinstance(error, utils.RevisionNotFoundError):
            return UsageError(
                f"{self.holds} {self.name} has no revision {self.revision or 'main'} on the Hub. "
                "Give one of its commits, tags or branches after an @."
            )
        cause = " ".join(str(error).split())[:300]
        return UsageError(
            f"{self.holds} {self.given} is no file or folder here, and the Hub did not give its "
            f"{wanted} ({cause}). Check the name and HF_TOKEN, or give {self.other_ways}."
        )
