"""Case-insensitive substring search, with the same result on both databases and in any locale."""

from typing import Final

MAX_REPLACEMENTS: Final = 16  # Older versions of SQLite can parse only about 30 nested calls.


def build_substring_filter(expression: str, text: str) -> tuple[str, dict[str, str]]:
    """Return a condition that `expression` contains `text` in any case, and its parameters.

    `lower()` folds only ASCII, so each other letter of `text` is folded by a `replace()`. A `text`
    that needs over `MAX_REPLACEMENTS` is matched by a prefix, so callers check the rows again.
    """
    replacements: dict[str, str] = {}
    needle = ""
    for character in text:
        if len(replacements) >= MAX_REPLACEMENTS:
            break
        for variant in (character, character.upper()):
            if len(variant) == 1 and not variant.isascii() and variant != character.lower():
                replacements.setdefault(variant, character.lower())
        needle += character.lower()
    sql, params = f'lower({expression} COLLATE "C")', {"needle": needle}
    for index, (upper, lower) in enumerate(replacements.items()):
        sql = f"replace({sql}, :upper_{index}, :lower_{index})"
        params |= {f"upper_{index}": upper, f"lower_{index}": lower}
    return f"instr({sql}, :needle) > 0", params
