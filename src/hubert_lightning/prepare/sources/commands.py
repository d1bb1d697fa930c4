"""The file and channels named by a shell command that only decodes audio, as Kaldi and lhotse list them.

Commands are read, and never run. Any word that is not known to leave the sound as it is gets the command refused.
"""

import re
from collections.abc import Iterator

from hubert_lightning.prepare.sources.record import stem

# A bar, or a word in which nothing means anything to a shell but its quotes.
WORD = re.compile(r"""\||(?:[^\s'"|;&<>$`()\\*?]++|'[^']*+'|"[^"$`\\]*+")++""")
QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
SILENCER = re.compile(r"\s2> ?/dev/null")
STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")
CONTAINERS = "wav|sph|nist|flac|mp3|ogg|vorbis|opus|aiff?|au|sox|rif"

# For each program, the options that take no value, and a pattern for the value of each other one.
# Rates and sample formats are passed over, since a corpus has its own.
FLAGS = {
    "cat": "",
    "flac": r"-[cdsf]+|--(stdout|decode|silent|totally-silent|force)",
    "sph2pipe": r"-[pua]|-c[12]",
    "sox": r"-[qRDGsL2]|-V\d?|-[rbc]\d+k?|-twav|--(no-dither|ignore-length|guard)",
    "ffmpeg": r"-(nostdin|nostats|hide_banner|y|vn|sn|bitexact)",
}
OPTIONS = {
    "cat": {},
    "flac": {},
    "sph2pipe": {"-f": CONTAINERS, "-c": "[12]"},
    "sox": {
        "-t|--type": rf"\.?({CONTAINERS}|wavpcm)",
        "-r|--rate|-b|--bits|-c|--channels": r"[\d.]+k?",
        "-e|--encoding": r"(un)?signed(-integer)?|float(ing-point)?",
    },
    "ffmpeg": {
        "-i|-v|-loglevel|-threads|-ar|-ac|-ab|-b:a|-sample_fmt": ".+",
        "-f": CONTAINERS,
        "-acodec|-c:a|-codec:a": r"pcm_[sf]\d+le",
        "-map_channel": r"0\.0\.\d+",
        "-af|-filter:a": r"pan=(mono|1c)\|(c0|FC)=(c\d+|FL|FR)",
    },
}
SOX_EFFECTS = re.compile(r"(?:(?:remix (?:-|([1-9]\d*(?:,[1-9]\d*)*))|rate(?: -[qlmhv])?(?: [\d.]+k?)?|channels 1) )*")

Decoded = tuple[str, tuple[int, ...]]  # a file, and its channels counted from 0


def read_command(command: str) -> Decoded:
    """Raises a ValueError that names what the command does besides decoding."""
    command = SILENCER.sub("", command).strip().removesuffix("|")
    if rest := WORD.sub("", command).split():
        raise ValueError(f"it uses the shell's {rest[0]}")
    stages: list[list[str]] = [[]]
    for word in WORD.findall(command):
        if word == "|":
            stages.append([])
        else:
            stages[-1].append(QUOTED.sub(r"\1\2", word))
    path, channels = _read_stage(stages[0])
    if not path or path in STREAMS:
        raise ValueError("it names no file")
    for stage in stages[1:]:
        source, chosen = _read_stage(stage)
        if source not in STREAMS or (chosen and channels):
            raise ValueError(f"its {stage[0]} does more than convert what it is given")
        channels = channels or chosen
    return path, channels


def mixes_down(command: str) -> bool:
    """Whether a command that `read_command` accepts makes one channel of all."""
    return command.endswith("|") and bool(re.search(r"\s(-ac|-c|--channels|channels) *1\b|\sremix +-", command))


def _read_stage(words: list[str]) -> Decoded:
    program = stem(words[0]) if words else "nothing"
    if program not in FLAGS:
        raise ValueError(f"it runs {program}")
    arguments = list(_arguments(program, words[1:]))
    options = dict(arguments)
    operands = [value for option, value in arguments if not option]
    if program == "ffmpeg":
        return _ffmpeg(arguments, operands)
    if program == "sox":
        return _sox(arguments, operands)
    if len(operands) != 1:
        raise ValueError(f"it gives {program} {len(operands)} files")
    side = options.get("-c") or "".join(option[2] for option in options if option in ("-c1", "-c2"))
    return operands[0], (int(side) - 1,) if side else ()


def _arguments(program: str, words: list[str]) -> Iterator[tuple[str, str]]:
    """Each option with its value, and each other word with no option."""
    rest = iter(words)
    for word in rest:
        if word == "-" or not word.startswith("-"):
            yield "", word
        elif re.fullmatch(FLAGS[program], word):
            yield word, ""
        else:
            value = next(rest, "")
            allowed = (pattern for names, pattern in OPTIONS[program].items() if word in names.split("|"))
            if not any(re.fullmatch(pattern, value) for pattern in allowed):
                raise ValueError(f"it gives {program} {word} {value}".strip())
            yield word, value


def _sox(arguments: list[tuple[str, str]], operands: list[str]) -> Decoded:
    if len(operands) < 2 or operands[1] not in STREAMS:
        raise ValueError("its sox does not read one file and write to a pipe")
    _require_own_rate(arguments[: arguments.index(("", operands[0]))], r"-[rc][\d.]*k?|--rate|--channels")
    effects = SOX_EFFECTS.fullmatch("".join(f"{word} " for word in operands[2:]))
    if not effects or operands[2:].count("remix") > 1:
        raise ValueError(f"it applies the effect `{' '.join(operands[2:])}`")
    return operands[0], tuple(int(number) - 1 for number in effects[1].split(",")) if effects[1] else ()


def _ffmpeg(arguments: list[tuple[str, str]], operands: list[str]) -> Decoded:
    inputs = [value for option, value in arguments if option == "-i"]
    if len(inputs) != 1 or len(operands) != 1 or operands[0] not in STREAMS:
        raise ValueError("its ffmpeg does not read one file and write to a pipe")
    _require_own_rate(arguments[: arguments.index(("-i", inputs[0]))], "-ar|-ac")
    channels = []
    for option, value in arguments:
        if option in ("-map_channel", "-af", "-filter:a"):
            name = re.split(r"[.=]c?", value)[-1]
            channels.append(("FL", "FR").index(name) if name.isalpha() else int(name))
    return inputs[0], tuple(channels)


def _require_own_rate(input_options: list[tuple[str, str]], pattern: str) -> None:
    for option, _ in input_options:
        if re.fullmatch(pattern, option):
            raise ValueError(f"its {option} before the input overrides what the file says")
