// lazygraph._cpu.find_repeats: the rows of a matrix that repeat an earlier one, bit for bit.
#pragma once

#include <stdint.h>

#include <string_view>
#include <vector>

namespace lazygraph::cpu {

// Fills the two arrays at `kinds_at` and `examples_at`, so that row r equals row examples[kinds[r]], and
// returns the number of examples. A row is compared with one candidate only. That misses a few repeats, and
// keeps the time linear even where all rows start alike.
inline int64_t find_repeats(uintptr_t rows_at, size_t num_rows, size_t row_bytes, uintptr_t kinds_at,
                            uintptr_t examples_at) {
    constexpr size_t kHashedBytes = 64, kSlotsARow = 4, kRowsAhead = 8;
    const auto row = [&](size_t r) {
        return std::string_view(reinterpret_cast<const char*>(rows_at) + r * row_bytes, row_bytes);
    };
    int64_t *kinds = reinterpret_cast<int64_t*>(kinds_at),
            *examples = reinterpret_cast<int64_t*>(examples_at), count = 0;
    std::vector<int64_t> slots(kSlotsARow * num_rows, -1);
    for (size_t r = 0; r < num_rows; ++r) {
        if (r + kRowsAhead < num_rows) __builtin_prefetch(row(r + kRowsAhead).data());
        int64_t& kind = slots[std::hash<std::string_view>()(row(r).substr(0, kHashedBytes)) % slots.size()];
        if (kind < 0 || row(size_t(examples[kind])) != row(r)) examples[kind = count++] = int64_t(r);
        kinds[r] = kind;
    }
    return count;
}

}  // namespace lazygraph::cpu
