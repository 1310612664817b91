"""Turns the text of an argument into its value, or says what was expected."""

import re
import sys

from apex_channel.plan.shards import Shard
from apex_channel.plan.variant_files import FORMS
from apex_channel.plan.wheels import ALL, OLDEST_MINOR, is_served
from apex_channel.util.errors import InputError


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise InputError("expected a whole number, 1 or more")
    return int(text)


def seconds(text: str) -> int:
    return min(count(text), sys.maxsize)  # A longer number would overflow a float.


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise InputError("expected a whole number from 0 to 65535")
    return int(text)


def shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError("expected I/N with I from 1 to N, such as 2/4")
    return Shard(int(match[1]), int(match[2]))


def minor(text: str) -> str:
    if text != ALL and not (re.fullmatch(FORMS["pytorch"][0], text) and is_served(text)):
        raise InputError(f"expected a minor release from {OLDEST_MINOR} on, such as 2.11, or {ALL}")
    return text


def python(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9][0-9]?", text):
        raise InputError("expected a minor release, such as 3.12")
    return text
