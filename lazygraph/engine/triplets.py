"""The line graph and its cosines, in Triton.

The search links each edge `a` to a run of successors, less at most one that is skipped. Its n-th triplet is

    b = first_successor[a] + n, plus one from the skipped edge on
    cosine = -vectors[a] . vectors[b] / (distances[a] * distances[b])

Every decision was made by the search, in float64. This kernel compares no length.
"""

import triton
import triton.language as tl

# A row of 16 holds the triplets of most edges, and rows follow each other in the output. These are no
# parameters, because Triton's releases differ on whether a compiled kernel takes its constants again.
EDGES = tl.constexpr(64)
SLOTS = tl.constexpr(16)
# Two slots for each thread. With eight it takes some 180 registers, and only 8 warps fit on a multiprocessor.
WARPS = 16


# Specializing would compile anew for sizes and addresses that divide by 16, and gain nothing.
@triton.jit(
    do_not_specialize=[
        "links",
        "vectors",
        "distances",
        "triplet_index",
        "cosines",
        "num_edges",
        "num_triplets",
    ]
)
def write_triplets(
    links: tl.tensor,
    vectors: tl.tensor,
    distances: tl.tensor,
    triplet_index: tl.tensor,
    cosines: tl.tensor,
    num_edges: tl.int64,
    num_triplets: tl.int64,
) -> None:
    edge = tl.program_id(0).to(tl.int64) * EDGES + tl.arange(0, EDGES)[:, None]
    is_edge = edge < num_edges
    first_successor = tl.load(links + edge, is_edge, other=0)
    skipped = tl.load(links + num_edges + edge, is_edge, other=0)
    triplet_end = links + num_edges + num_edges + edge
    begin = tl.load(triplet_end - 1, is_edge & (edge > 0), other=0)
    count = (tl.load(triplet_end, is_edge, other=0) - begin).to(tl.int32)

    scale = -1 / tl.load(distances + edge, is_edge, other=1)
    back_x = scale * tl.load(vectors + 3 * edge, is_edge, other=0)
    back_y = scale * tl.load(vectors + 3 * edge + 1, is_edge, other=0)
    back_z = scale * tl.load(vectors + 3 * edge + 2, is_edge, other=0)

    most = tl.max(count)
    done = 0
    while done < most:
        slot = done + tl.arange(0, SLOTS)[None, :]
        is_triplet = slot < count
        second = first_successor + slot
        second += (second >= skipped).to(tl.int64)
        along = back_x * tl.load(vectors + 3 * second, is_triplet, other=0)
        along += back_y * tl.load(vectors + 3 * second + 1, is_triplet, other=0)
        along += back_z * tl.load(vectors + 3 * second + 2, is_triplet, other=0)
        cosine = along / tl.load(distances + second, is_triplet, other=1)

        triplet = begin + slot
        tl.store(triplet_index + triplet, tl.broadcast_to(edge, (EDGES, SLOTS)), is_triplet)
        tl.store(triplet_index + num_triplets + triplet, second, is_triplet)
        tl.store(cosines + triplet, tl.minimum(tl.maximum(cosine, -1.0), 1.0), is_triplet)
        done += SLOTS
