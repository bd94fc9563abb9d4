"""Cuts a shell script into its commands, and expands their words as far as that needs nothing to be run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trainlane.compat.manifest_fields import Draft

_SUBSTITUTION = r"\$\((?>(?:[^()]|\((?>(?:[^()]|\([^()]*\))*)\))*)\)|`[^`]*`"
_VARIABLE = r"\$\{[^}]*\}|\$\w+"
_QUOTED = rf"""'[^']*'|"(?>(?:\\.|{_SUBSTITUTION}|(?!\$\()[^"\\`])*)\""""
_WORD = rf"""(?>(?:{_QUOTED}|\\.|{_SUBSTITUTION}|{_VARIABLE}|(?!\$[({{])[^\s;&|<>()'"\\`])+)"""
_TOKEN = re.compile(
    rf"(?P<blank>(?:[^\S\n]|\\\n)+|#[^\n]*)"
    rf"|(?P<redirection>\d?(?P<how><<<|<<-?|[<>]&|&?>>?|<)[^\S\n]*(?P<target>{_WORD})?)"
    rf"|(?P<operator>&&|\|\||[;&|()\n])|(?P<word>{_WORD})",
    re.DOTALL,
)
_PART = re.compile(rf"{_QUOTED}|\\.|{_SUBSTITUTION}|{_VARIABLE}|.", re.DOTALL)
_PART_IN_QUOTES = re.compile(rf'\\[$`"\\\n]|{_SUBSTITUTION}|{_VARIABLE}|.', re.DOTALL)
_NAMED = re.compile(r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?:(?P<colon>:?)-(?P<default>[^$`'\"]*))?\}")
_OPENS = ("if", "for", "while", "until", "case", "{", "(")
_CLOSES = ("fi", "done", "esac", "}", ")")
_LEADS = ("then", "else", "do", "{")


@dataclass
class Command:
    words: list[str] = field(default_factory=list)  # as they were written
    redirections: list[str] = field(default_factory=list)
    is_conditional: bool = False


def commands(script: str) -> Iterator[Command]:
    """Raises ValueError where a quote or a bracket is not closed."""
    command, position = Command(), 0
    blocks: list[str] = []
    documents: list[str] = []  # the words that end this line's here-documents
    script += "\n"
    while position < len(script):
        if not (token := _TOKEN.match(script, position)):
            raise ValueError(script[position : position + 40])
        position = token.end()
        text = token["word"] or token["operator"]
        if token["redirection"] and token[0] != "2>&1":  # both streams go to our log too
            command.redirections.append(token[0])
            if token["how"] in ("<<", "<<-"):
                documents.append(re.sub(r"""['"\\]""", "", token["target"] or ""))
        if text and (token["operator"] or not command.words):
            if text in _OPENS:
                blocks.append(text)
            elif text in _CLOSES and blocks and (text, blocks[-1]) != (")", "case"):
                blocks.pop()
        if token["word"] and (command.words or text not in (*_LEADS, *_CLOSES)):
            command.words.append(text)
            command.is_conditional |= bool(blocks)
        elif token["operator"]:
            if command.words or command.redirections:
                yield command
            follows_test = text == "&&" and command.words[:1] in (["["], ["[["], ["test"])
            command = Command(is_conditional=text == "||" or follows_test)
            while text == "\n" and documents:
                end = re.compile(rf"(?m)^[ \t]*{re.escape(documents.pop(0))}$").search(script, position)
                position = end.end() if end else len(script)


@dataclass
class Expansion:
    """`open` has what only a shell in the pod could expand, which stays as it was written."""

    known: Mapping[str, str]
    draft: Draft
    open: list[str] = field(default_factory=list)
    defaulted: list[str] = field(default_factory=list)

    def _value(self, part: str) -> str | None:
        if use := _NAMED.fullmatch(part):
            value = self.known.get(use["bare"] or use["name"])
            if use["default"] is not None and (value is None or (use["colon"] and not value)):
                self.defaulted += [part] * (value is None)
                return use["default"]
            if value is not None:
                return self.draft.repeat(value, part)
        self.open.append(part)
        return None

    def _in_quotes(self, text: str) -> Iterator[str]:
        for part in _PART_IN_QUOTES.findall(text):
            if part[0] == "\\" and len(part) > 1:
                yield part[1].strip("\n")
            else:
                yield value if part[0] in "$`" and (value := self._value(part)) is not None else part

    def words(self, word: str, *, split: bool = True) -> list[str]:
        """A variable outside quotes may become several words, or none."""
        words: list[list[str]] = [[]]
        for index, part in enumerate(_PART.findall(word)):
            if part[0] == "'":
                words[-1].append(part[1:-1])
            elif part[0] == '"':
                words[-1].append("".join(self._in_quotes(part[1:-1])))
            elif part[0] == "\\":
                words[-1] += part[1].strip("\n")
            elif part[0] in "$`" and (value := self._value(part)) is not None:
                first, *others = re.split(r"[ \t\n]+", value) if split else [value]
                words[-1] += first
                words += map(list, others)
            else:
                words[-1].append(part)
                if (split and part in "*?[{") or (part, index) == ("~", 0):
                    self.open.append(part)
        return ["".join(parts) for parts in words if parts]
