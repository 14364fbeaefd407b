"""Compare and hash fingerprints, which identify the user's code by its numerical results.

A fingerprint is a flat list with two numbers for each tensor: its norm, and its dot product with a
fixed vector.
"""

from collections.abc import Mapping

from initlab.core.settings import compute_digest

RELATIVE_TOLERANCE = 2e-5  # Relative to the tensor's norm.
ABSOLUTE_TOLERANCE = 1e-8  # Relative to the largest norm in the fingerprint.


def are_fingerprints_close(first: list[float], second: list[float]) -> bool:
    """Return whether two fingerprints differ only by rounding."""
    if len(first) != len(second):
        return False
    norms = first[::2]
    absolute_tolerance = ABSOLUTE_TOLERANCE * max(norms, default=0)
    return all(
        abs(first[index] - second[index])
        <= RELATIVE_TOLERANCE * norms[index // 2] + absolute_tolerance
        for index in range(len(first))
    )


def compute_code_hash(
    fingerprint: list[float], known_fingerprints: Mapping[str, list[float]]
) -> str:
    """Reuse the hash of a close known fingerprint, because different CPUs round differently."""
    for code_hash, known_fingerprint in known_fingerprints.items():
        if are_fingerprints_close(fingerprint, known_fingerprint):
            return code_hash
    rounded_norm_sum = f"{sum(fingerprint[::2]):.3g}"
    return compute_digest(rounded_norm_sum)[:6] + compute_digest(fingerprint)[:6]
