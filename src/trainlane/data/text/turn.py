"""One turn as it is in service: the prompt that the model is given, and the answer that it has to produce."""

import contextlib
import dataclasses
from typing import Any

from trainlane.data.text import template
from trainlane.data.text.conventions import END_THINK, THINK, Conventions
from trainlane.data.text.messages import Message
from trainlane.data.text.template import TemplateError
from trainlane.data.text.tokenizer import Tokenizer

_PLACEHOLDER = "Zq0qZ"
_THINKING_SWITCHES = ("enable_thinking", "thinking")

FIXES = {
    "text": "Set data.chat_template to one that writes it",
    "reasoning": "Remove the reasoning from the data, or set data.chat_template to one that writes it",
    "tool calls": "Choose a model that calls tools, or set data.chat_template to one that writes every call",
}


@dataclasses.dataclass(frozen=True)
class Renderer:
    """Writes one row's messages."""

    tokenizer: Tokenizer
    conventions: Conventions
    name: str  # the template's, for messages
    where: str
    arguments: dict[str, Any]

    def render(self, messages: list[Message], *, prompt: bool) -> str:
        spelt = list(map(self.conventions.spelt, messages))
        return template.render(self.tokenizer, self.where, spelt, self.arguments, prompt=prompt)

    def refusal(self, messages: list[Message], problem: str, fix: str) -> TemplateError:
        """About the last of the messages."""
        return TemplateError(
            f"{self.where}, message {len(messages)} ({messages[-1]['role']}): {self.name} {problem}. {fix}."
        )

    def turn(self, messages: list[Message]) -> tuple[str, str]:
        """The prompt for the last message, and that message through the token that ends it."""
        message = messages[-1]
        prompt, through = self.render(messages[:-1], prompt=True), self.render(messages, prompt=False)
        reasoning, content = self._reasoning_and_content(message)
        answer = through[len(prompt) :] if through.startswith(prompt) else self._realigned(messages, prompt)
        if self.conventions.knows_think_tags:
            answer = self._with_reasoning(prompt, answer, reasoning)
        if reasoning not in answer:
            raise self._without_reasoning(messages)
        start = answer.find(content, answer.find(reasoning) + len(reasoning))
        if start < 0:
            is_beside_calls = "tool_calls" in message
            fix = "Remove the text beside the call, or set data.chat_template" if is_beside_calls else FIXES["text"]
            raise self.refusal(messages, "changes or leaves out its text", fix)
        names = (call["function"]["name"] for call in message.get("tool_calls", ()))
        if any(name not in answer for name in (*names, str(message.get("function_calls", "")).strip())):  # OLMo's
            raise self.refusal(messages, "leaves out its tool calls", FIXES["tool calls"])
        if ended := self.conventions.ended(answer, start + len(content), is_call="tool_calls" in message):
            return prompt, ended
        raise self.refusal(
            messages,
            "writes no end token after it, so the model would not learn to stop",
            "Set data.chat_template to one that ends it with {{ eos_token }}, or list its own in model.new_tokens",
        )

    def _reasoning_and_content(self, message: Message) -> tuple[str, str]:
        """Both are stripped, as templates treat the space around them each in its own way."""
        reasoning, content = message.get("reasoning_content", ""), message["content"]
        if not reasoning and self.conventions.knows_think_tags and END_THINK in content:
            reasoning, _, content = content.partition(END_THINK)
            reasoning = reasoning.strip().removeprefix(THINK)
        return reasoning.strip(), content.strip()

    def _realigned(self, messages: list[Message], prompt: str) -> str:
        """The answer, where the template writes what precedes it differently once the answer is there."""
        *earlier, last, message = messages
        reasoning, content = self._reasoning_and_content(message)
        if not reasoning and END_THINK not in message["content"]:
            with contextlib.suppress(TemplateError):  # if the prompt opens the reasoning, the answer closes it
                thinking = self.render([*earlier, last, message | {"reasoning_content": _PLACEHOLDER}], prompt=False)
                if thinking.startswith(prompt + _PLACEHOLDER):
                    return thinking[len(prompt + _PLACEHOLDER) :]
        earlier.append(last | {"content": _PLACEHOLDER})
        _, found, opening = self.render(earlier, prompt=True).rpartition(_PLACEHOLDER)
        _, kept, written = self.render([*earlier, message], prompt=False).rpartition(_PLACEHOLDER)
        if not (found and kept):
            raise self.refusal(earlier, "leaves out its text", FIXES["text"])
        start = written.rfind(content) if content else -1
        shared = self.conventions.shared(opening, written if start < 0 else written[:start])
        if reasoning and reasoning in written and opening[shared:].strip():  # the prompt has closed the reasoning
            raise self._without_reasoning(messages)
        # The message before may end otherwise, once it is not the last.
        cue = self.conventions.from_last_token(opening[shared:])
        place = written.find(cue, shared, max(start, 0)) if cue else -1
        return written[shared if place < 0 else place + len(cue) :]

    def _with_reasoning(self, prompt: str, answer: str, reasoning: str) -> str:
        """DeepSeek-R1's template and others write no reasoning, though their models do."""
        if END_THINK in answer:
            return answer
        closed = f"{reasoning}\n{END_THINK}\n\n" + answer.lstrip("\n")
        if prompt.rstrip().endswith(THINK):
            return closed
        if reasoning and self.conventions.hides_reasoning and not prompt.rstrip().endswith(END_THINK):
            return f"{THINK}\n{closed}"
        return answer

    def _without_reasoning(self, messages: list[Message]) -> TemplateError:
        for switch in _THINKING_SWITCHES:
            if switch in self.conventions.source and not self.arguments.get(switch):
                with contextlib.suppress(TemplateError):
                    dataclasses.replace(self, arguments=self.arguments | {switch: True}).turn(messages)
                    fix = f"Set data.chat_template_kwargs.{switch}=true, or the same in the row's chat_template_kwargs"
                    return self.refusal(messages, "turns thinking off, so its reasoning cannot be trained", fix)
        return self.refusal(messages, "leaves out its reasoning", FIXES["reasoning"])
