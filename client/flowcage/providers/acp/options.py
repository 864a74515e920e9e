"""A call's model and effort, as choices among the settings that the agent offers for its session."""

from collections.abc import Sequence
from typing import NamedTuple

from acp.schema import SessionConfigOptionSelect, SessionConfigSelectGroup, SessionConfigSelectOption

from flowcage.providers.agent_types import claude_tier
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.text import clip, one_line


class Choice(NamedTuple):
    setting: str
    value: str
    names: tuple[str, ...]
    group: str | None
    is_current: bool

    def __str__(self) -> str:
        return self.names[0] if self.group is None else f"{self.names[0]} (provider {self.group})"


def choose_model(offered: Sequence[object], request: AgentRequest) -> Choice | None:
    """An agent's groups of models stand for providers."""
    model = request.model
    if model is None and request.provider is None:
        return None
    everything = choices = _choices(offered, "model")
    if not choices:
        request.warn("the ACP agent offers no choice of model, so `model` and `provider` have no effect")
        return None
    if request.provider is not None:
        choices = [choice for choice in choices if choice.group == request.provider]
        if not choices:
            raise _not_offered("provider", request.provider, everything)
    if model is not None:
        tier = claude_tier(model)
        named = [choice for choice in choices if model.lower() in choice.names]
        if named := named or [choice for choice in choices if tier and tier in map(claude_tier, choice.names)]:
            choices = named
        elif tier:
            request.warn(f"the ACP agent has no model {model!r}, so its default is used")
        else:
            raise _not_offered("model", model, choices)
    return max(choices, key=lambda choice: choice.is_current)


def current_model(offered: Sequence[object]) -> str | None:
    return next((choice.value for choice in _choices(offered, "model") if choice.is_current), None)


def choose_effort(offered: Sequence[object], request: AgentRequest) -> Choice | None:
    if request.effort is None:
        return None
    chosen = next((choice for choice in _choices(offered, "thought_level") if request.effort in choice.names), None)
    if chosen is None:
        request.warn(f"the ACP agent does not offer the effort {request.effort!r}, so its default is used")
    return chosen


def _choices(offered: Sequence[object], category: str) -> list[Choice]:
    def choice(setting: SessionConfigOptionSelect, option: SessionConfigSelectOption, group: str | None) -> Choice:
        names = (option.name.lower(), option.value.lower())
        return Choice(setting.id, option.value, names, group, option.value == setting.current_value)

    choices: list[Choice] = []
    for setting in offered:
        if isinstance(setting, SessionConfigOptionSelect) and setting.category == category:
            for entry in setting.options:
                if isinstance(entry, SessionConfigSelectGroup):
                    choices += [choice(setting, option, entry.group) for option in entry.options]
                else:
                    choices.append(choice(setting, entry, None))
    return choices


def _not_offered(option: str, name: str, choices: list[Choice]) -> WorkflowError:
    models = clip(", ".join(map(str, choices)), 2000)
    return invalid(f"agent(): the ACP agent has no {option} '{one_line(name)}'; it offers {models}")
