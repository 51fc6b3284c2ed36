"""Near-duplicate search: one picture re-encoded, resized, brightened, shifted, flipped or rotated.

Each image is reduced to a signature. A forest of random projection trees finds each signature's
nearest neighbours in `O(N log N)`. A pair is then aligned by least squares, and is accepted if what
remains is small, both in absolute terms and relative to the other neighbours. The relative test
keeps apart images that all look alike, such as handwritten ones or the frames of a fixed camera.
"""

from keras_selectaugment.data.duplicates.clusters import (
    cluster_near_duplicates,
    find_matches,
    merge_groups,
)
from keras_selectaugment.data.duplicates.signatures import (
    SIGNATURE_SIZE,
    UPRIGHT_SIGNATURE_SIZE,
    compute_signature,
)

__all__ = [
    "SIGNATURE_SIZE",
    "UPRIGHT_SIGNATURE_SIZE",
    "cluster_near_duplicates",
    "compute_signature",
    "find_matches",
    "merge_groups",
]
