"""The prompts that a tuning run sends: a sample of the user's file, or the built-in set.

A file passes through `decoding` (bytes to text), `formats` (text to records), `records` (a record
to prompts) and `sampling`. Prompts are private, so no message or note quotes the file.
"""

from drafttable_tuner.prompts.builtin import builtin_prompts
from drafttable_tuner.prompts.model import Message, Prompt, Sample
from drafttable_tuner.prompts.sampling import read_prompts

__all__ = ["Message", "Prompt", "Sample", "builtin_prompts", "read_prompts"]
