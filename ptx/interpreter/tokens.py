"""PTX text as a stream of tokens that know their lines."""

import re

from ptx.interpreter.errors import PTXError
from ptx.interpreter.syntax import Literal

TOKEN = re.compile(
    r"""[A-Za-z_$%](?:[\w$.]|::)* | \.[A-Za-z_]\w* | \d+\.\d*(?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+ | \d\w*
    | //[^\n]* | /\*.*?(?:\*/|\Z) | "[^"\n]*" | \n | \S""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
NAME = re.compile(r"[A-Za-z_$%]", re.ASCII)
INTEGER = re.compile(r"(?:0[xX]([0-9a-fA-F]+)|0[bB]([01]+)|(0[0-7]*)|([1-9][0-9]{0,19}))U?")
HEX_FLOAT = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")
DECIMAL_FLOAT = re.compile(r"[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
INLINE_MARKS = {"// begin inline asm": True, "// end inline asm": False}
END = ""


class TokenStream:
    def __init__(self, source: str) -> None:
        self.texts: list[str] = []
        self.lines: list[int] = []
        self.position = 0
        self.inline_assembly: set[int] = set()  # The lines between the comments that compilers put around it.
        line, is_inline = 1, False
        for text in TOKEN.findall(source.removeprefix("\ufeff")):
            if text == "\n":
                line += 1
                if is_inline:
                    self.inline_assembly.add(line)
            elif text.startswith("/*"):
                if not text[2:].endswith("*/"):
                    raise PTXError(line, "this comment is never closed")
                line += text.count("\n")
            elif text.startswith("//"):
                is_inline = INLINE_MARKS.get(text.rstrip(), is_inline)
            else:
                self.texts.append(text)
                self.lines.append(line)
        self.texts.append(END)
        self.lines.append(self.lines[-1] if self.lines else 1)

    @property
    def next(self) -> str:
        return self.texts[self.position]

    @property
    def line(self) -> int:
        return self.lines[self.position]

    def unexpected(self, wanted: str) -> PTXError:
        found = "the end of the text" if self.next == END else repr(self.next[:60])
        return PTXError(self.line, f"expected {wanted}, found {found}")

    def take(self) -> str:
        if self.next == END:
            raise self.unexpected("more")
        self.position += 1
        return self.texts[self.position - 1]

    def accept(self, text: str) -> bool:
        found = self.texts[self.position] == text
        self.position += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def at_name(self) -> bool:
        return NAME.match(self.next) is not None

    def name(self) -> str:
        if not self.at_name():
            raise self.unexpected("a name")
        return self.take()

    def string(self) -> str:
        if len(self.next) < 2 or self.next[0] != '"':
            raise self.unexpected("a string")
        return self.take()[1:-1]

    def integer(self) -> int:
        match = INTEGER.fullmatch(self.next)
        if not match or not match.lastindex:
            raise self.unexpected("an integer")
        value = int(match[match.lastindex], (16, 2, 8, 10)[match.lastindex - 1])
        if value >> 64:
            raise self.unexpected("an integer of at most 64 bits")
        self.take()
        return value

    def literal(self) -> Literal:
        sign = -1 if self.accept("-") else 1
        if match := HEX_FLOAT.fullmatch(self.next):
            self.take()
            digits = match[1] or match[2]
            return Literal(int(digits, 16) ^ (sign < 0) << (4 * len(digits) - 1), "f32" if match[1] else "f64")
        if not self.next.isdigit() and DECIMAL_FLOAT.fullmatch(self.next):
            return Literal(sign * float(self.take()))
        if not self.next[:1].isdigit():
            raise self.unexpected("an operand")
        return Literal(sign * self.integer())
