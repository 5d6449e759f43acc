"""Why recorded scores may differ from today's, other than by the user's new reward."""

from collections.abc import Iterator

from bus.recording.config_history import ConfigHistory
from bus.recording.reader import Recording
from deploy.rescoring.findings import Findings
from deploy.rescoring.recorded_groups import RecordedGroup
from deploy.rescoring.request import KEYS_OF_EVERY_ENV, Request
from deploy.startup.code_checksums import code_checksums
from schemas.events import Rewound, RunConfigured


def possible_causes(recording: Recording, request: Request, findings: Findings) -> Iterator[str]:
    """Yield a note for each."""
    if (group := findings.first_other_reward) and _is_scored_as_it_was(recording, request, group):
        yield (
            f"env.{group.result.env} has the settings and the code that it had at step {group.step}, and yet its rewards "
            "differ. Either the answers or other data that it reads have changed, or its file was edited while the run "
            "went on, or it is no function of the transcript."
        )
    for mark in recording.index.marks(Rewound.topic):
        if findings.first_step and findings.first_step <= mark.step:
            rewound = recording.event(mark, Rewound)
            if _changes_scores(rewound, request):
                yield (
                    f"The run was changed after step {mark.step} ({'; '.join(rewound.changes)}), and earlier steps may "
                    f"differ for that reason. --from {mark.step + 1} leaves them out."
                )


def _is_scored_as_it_was(recording: Recording, request: Request, group: RecordedGroup) -> bool:
    """False if that is unknown, as in a recording without checksums of code."""
    name, then, now = group.result.env, group.config, request.config
    recorded = ConfigHistory(recording).recorded(group.step)
    if not isinstance(recorded, RunConfigured) or (then.env[name], then.sampling) != (now.env[name], now.sampling):
        return False
    prefixes = f"env.{name}.", "sampling."
    code = {key: checksum for key, checksum in code_checksums(now).items() if key.startswith(prefixes)}
    return bool(code) and code.items() <= recorded.code.items()


def _changes_scores(rewound: Rewound, request: Request) -> bool:
    keys = {change.partition(":")[0] for change in rewound.changes}
    return bool(keys & KEYS_OF_EVERY_ENV or set(rewound.changed_envs) & set(request.envs))
