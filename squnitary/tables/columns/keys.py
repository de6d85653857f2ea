"""Which columns may identify someone.

What clearly points to a person or a record is a key, and a model keeps none of its values. But job
titles and people's names look alike. So labels are kept as they are only if they are evidently
harmless, and all others are modelled under pseudonyms.
"""

import re

import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import as_numbers, distinct, label
from squnitary.tables.columns.column import Ignored

FEW_VALUES = 20  # so few that all may differ by chance, or that they are kinds and not individuals
_PERSON = (
    "person|patient|customer|client|user|member|employee|student|participant|respondent|donor|"
    "driver|guest|author|owner|doctor|agent|applicant|buyer|seller|player|passenger"
)
_RECORD = "account|household|family|subject|case|order|invoice|policy|contract|card|device|session"
_NUMBER = "id|no|nr|num|number|key|code|ref"
_CONTACT = "e ?mail|(tele)?phone|tel|fax|mobile|address|ip|ssn|iban|passport|mrn|[ug]uid|login"
_ROLE = (
    "by|to|who|names?|contact|assignee|manager|supervisor|staff|rep|salesperson|teacher|nurse|"
    "physician|surgeon|operator|reviewer|reporter|sender|recipient|payee|tenant|kin|handle|street"
)
_KIND = (
    "country|nation|nationality|state|province|region|county|district|borough|city|town|"
    "neighbou?rhood|continent|airport|origin|dest|destination|station|language|currency|category|"
    "type|class|kind|group|genre|status|level|grade|band|range|size|colou?r|brand|make|model|"
    "manufacturer|product|item|species|breed|variety|department|industry|sector|occupation|job|"
    "job title|role|education|degree|major|race|ethnicity|religion|marital|method|mode|channel|"
    "plan|segment|reason|weather|month|day|quarter|period|season"
)
# These are matched with a column's name, as words in lower case.
_PERSONAL_NAME = re.compile(
    rf"(.* )?(({_PERSON}) ?({_NUMBER}|name)|(first|last|full|given|family|sur|nick) ?name)"
)
_KEY_NAME = re.compile(
    rf"(.* )?(id|({_RECORD}|{_CONTACT}|pin|access|security) ?({_NUMBER}))"
    rf"|{_PERSON}|{_CONTACT}|account|subject"
)
_TEXT_KEY_NAME = re.compile(rf"name|(.* )?(key|{_PERSON}|{_CONTACT})")
_ROLE_NAME = re.compile(rf"(.* )?({_ROLE}|{_PERSON})( \d+)?")
_KIND_NAME = re.compile(rf"(.* )?({_KIND})( name| code| \d+)?")
_CODE_NAME = re.compile(r"(.* )?((zip|post|postal)? ?code|zip|fips|sku|icd|naics|sic)")
_ROW_NAME = re.compile(r"(.* )?(key|index)|unnamed \d+")
# These are matched with cells.
_EMAIL = r"[^@\s]+@[^@\s]+\.\w+"
_PERSONAL_VALUE = "|".join(
    [
        rf".*{_EMAIL}.*",
        r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}|[\da-f]{32,}",  # UUIDs and hashes
        r"\+\d[\d ()-]{8,}|(\(\d{3}\) ?|\d{3}[ .-])\d{2,4}[ .-]\d{4}",  # telephones, SSNs
        r"\d{1,3}(\.\d{1,3}){3}",
        r"[A-Z]{2}\d\d( ?[A-Z\d]{4}){3}[A-Z\d ]*",  # IBANs
    ]
)
_CAPITALISED = r"[^\W\d_a-zß-ÿ][^\s\d]*"
_FULL_NAME = rf"{_CAPITALISED}( [a-z]{{2,3}})*( {_CAPITALISED}){{1,3}}"
# A street address, a long number however it is grouped, or a user's name such as j.smith.
_CONTACT_LIKE = (
    rf"\d+\w?,? {_CAPITALISED} .+|.*(?i:stra(ss|ß)e|weg|gata|rue|calle|via) .*\d.*"
    r"|\D*(\d[ ()./-]{0,2}){9,}\D*|@\w+|[a-z]+\.[a-z]+\d*"
)
_HARMLESS = r"[ -~]{1,3}|[ -@]{1,6}|[<>≤≥(\[]?[\d.,]+ ?(-|–|to|, ) ?[\d.,]+[)\]]?"
_SERIAL = r"[A-Za-z]+[-_ #]?\d{4,}|\d{16,}"
_SAMPLE_VALUES = 200
_MOST_DISTINCT = 0.8  # of the rows. Labels that repeat less tell nothing about a new row
_LONGEST_CODE = 6  # digits. A longer number that never repeats is a record's


def is_code_name(name: str) -> bool:
    """Whether the integers of a column of this name are codes, and not amounts."""
    return any(names.fullmatch(_words(name)) for names in (_KEY_NAME, _PERSONAL_NAME, _CODE_NAME))


def is_row_key(name: str, numbers: np.ndarray) -> bool:
    """Integers that never repeat, and either count the rows or are named as a key."""
    if len(numbers) <= FEW_VALUES or len(np.unique(numbers)) < len(numbers):
        return False
    counts_rows = numbers[0] in (0, 1) and np.all(np.diff(numbers) == 1)
    return bool(counts_rows or _ROW_NAME.fullmatch(_words(name)))


def are_personal(cells: pd.Series) -> bool:
    """Whether most cells are e-mail addresses, telephone numbers, UUIDs or the like."""
    return _share(cells, _PERSONAL_VALUE) > 0.5


def is_key(name: str, cells: pd.Series) -> bool:
    """Whether labels without holes hardly repeat, or are keys by their column's name or form."""
    words = _words(name)
    count = len(distinct(cells)[1])
    if _PERSONAL_NAME.fullmatch(words) or are_personal(cells):
        return True
    is_named = bool(_KEY_NAME.fullmatch(words) or _TEXT_KEY_NAME.fullmatch(words))
    if count <= FEW_VALUES:
        return is_named and _share(cells, _FULL_NAME) > 0.8
    if (
        not is_named
        and _CODE_NAME.fullmatch(words)
        and _share(cells, rf"\d{{1,{_LONGEST_CODE}}}") == 1
    ):
        return False  # a code that is made up would not exist
    return is_named or count > _MOST_DISTINCT * len(cells) or _share(cells, _SERIAL) > 0.8


def is_unclear(name: str, cells: pd.Series) -> bool:
    """Whether labels that are no key may still identify someone, and so need pseudonyms."""
    words = _words(name)
    values = distinct(cells)[1]
    if pd.api.types.infer_dtype(values) not in ("string", "integer", "floating", "mixed-integer"):
        return False  # intervals, dates and other objects that a program made
    if any(re.fullmatch(_PERSONAL_VALUE, label(value)[:100]) for value in values):
        return True
    if _KIND_NAME.fullmatch(words) or _share(cells, _HARMLESS) > 0.8:
        return False
    if _ROLE_NAME.fullmatch(words) or _share(cells, _CONTACT_LIKE) > 0.5:
        return True
    if len({re.sub(r"\d{1,3}$", "", label(value)) for value in values}) == 1 < len(values):
        return False  # Store 1, Store 2 and so on
    return len(values) > FEW_VALUES or (len(values) > 2 and _share(cells, _FULL_NAME) > 0.8)


def are_long_labels(numbers: np.ndarray) -> bool:
    """Integers of eight digits or more that repeat and use them all, as telephone numbers do."""
    values = np.unique(numbers).astype(np.int64)
    if len(values) < 3 or len(values) > len(numbers) / 2 or values[0] < 1e7:
        return False
    are_times = any(scale <= values[0] and values[-1] < 2 * scale for scale in (1e9, 1e12))  # Unix
    is_one_length = len(str(values[0])) == len(str(values[-1]))
    return is_one_length and not are_times and np.gcd.reduce(values) == 1


def belongs_to(key: pd.Series, cells: pd.Series, least_keys: int = 5) -> bool:
    """Whether a repeated key determines the cells, and they tell most of its values apart."""
    codes = np.stack([distinct(key)[0], distinct(cells)[0]], axis=1)
    codes = codes[(codes >= 0).all(axis=1)]
    keys, values = (len(pd.unique(column)) for column in codes.T)
    if not least_keys < keys < 0.9 * len(codes) or values < 0.8 * keys:
        return False
    return len(np.unique(codes, axis=0)) <= 1.05 * keys  # a few records may have been corrected


def describe_key(name: str, cells: pd.Series) -> Ignored:
    """The column, with a way to make up keys that none of `cells` is."""
    numbers = as_numbers(cells)
    if np.all(numbers % 1 == 0):
        # The next power of ten tells nothing but the number of digits. Long codes leave 1 free.
        digits = len(str(int(max(numbers.max(), 1))))
        return Ignored(name, "identifier", 1 if digits > 17 else 10**digits)
    if _share(cells, _EMAIL) > 0.5:
        return Ignored(name, "identifier", "new-{}@example.invalid")
    return Ignored(name, "identifier", "new-{}")


def _words(name: str) -> str:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", parted.lower()))


def _share(cells: pd.Series, pattern: str) -> float:
    """Of the first distinct cells, those that match. A long text is none of these things."""
    texts = [label(value)[:100] for value in distinct(cells)[1][:_SAMPLE_VALUES]]
    return float(np.mean([re.fullmatch(pattern, text) is not None for text in texts]))
