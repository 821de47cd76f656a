#include "cpu/dealing.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace lazygraph::cpu {
namespace {

// A deal takes about a round for each structure in a batch. One that takes this many times more is stuck.
constexpr int64_t kPatience = 32;

class Table {
public:
    Table(const Deck& deck, int64_t num_batches) : deck_(deck), loads_(num_batches) {
        for (int64_t batch = 0; batch < num_batches; ++batch)
            room_.insert(room_.end(), deck.budgets, deck.budgets + deck.num_budgets);
    }

    // The batches that take part in a round that starts with `first`, lightest first, in the low 32 bits.
    const std::vector<uint64_t>& line_up(int64_t first) {
        players_.clear();
        float lightest = INFINITY;
        for (uint32_t batch = 0; batch < loads_.size(); ++batch) {
            if (!has_room(batch, first)) continue;
            lightest = std::min(lightest, loads_[batch]);
            uint32_t bits;  // loads are not negative, so they are in the order of their bits
            std::memcpy(&bits, &loads_[batch], sizeof bits);
            players_.push_back(uint64_t(bits) << 32 | batch);
        }
        // A batch sits out while the lightest would still be lighter after its turn.
        const float heaviest = lightest + deck_.weights[first] / 2;
        const auto sits_out = [&](uint64_t player) { return loads_[uint32_t(player)] > heaviest; };
        players_.erase(std::remove_if(players_.begin(), players_.end(), sits_out), players_.end());
        std::sort(players_.begin(), players_.end());
        return players_;
    }

    // Returns whether the structure fitted.
    bool give(uint32_t batch, int64_t structure) {
        if (!has_room(batch, structure)) return false;
        for (int64_t kind = 0; kind < deck_.num_budgets; ++kind)
            room_[batch * deck_.num_budgets + kind] -= size(kind, structure);
        loads_[batch] += deck_.weights[structure];
        return true;
    }

private:
    int64_t size(int64_t kind, int64_t structure) const {
        return deck_.sizes[kind * deck_.num_structures + structure];
    }

    bool has_room(uint32_t batch, int64_t structure) const {
        bool fits = true;
        for (int64_t kind = 0; kind < deck_.num_budgets; ++kind)
            fits &= room_[batch * deck_.num_budgets + kind] >= size(kind, structure);
        return fits;
    }

    const Deck deck_;
    std::vector<int64_t> room_;  // (batches, budgets)
    std::vector<float> loads_;
    std::vector<uint64_t> players_;
};

}  // namespace

bool deal(const Deck& deck, int64_t num_batches, int64_t* owners) {
    Table table(deck, num_batches);
    std::vector<int64_t> returned;
    int64_t *next = deck.waiting, *const end = next + deck.num_structures;
    for (int64_t rounds = kPatience * (deck.num_structures / num_batches + 2); rounds && next < end;
         --rounds) {
        const std::vector<uint64_t>& players = table.line_up(*next);
        if (players.empty()) return false;
        returned.clear();
        for (auto player = players.begin(); player < players.end() && next < end; ++player, ++next) {
            owners[*next] = uint32_t(*player);
            if (!table.give(uint32_t(*player), *next)) returned.push_back(*next);
        }
        next = std::copy_backward(returned.begin(), returned.end(), next);
    }
    return next == end;
}

}  // namespace lazygraph::cpu
