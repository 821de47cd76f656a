// Fractional coordinates and volumes. Torch would call LAPACK three times for each cell.
//
// The operations are those of torch.linalg on x86-64, in the same order, so that both give the same bits.
#pragma once

#include <utility>

#include "geometry/batch.hpp"

namespace lazygraph::cpu {

// The LU factors of a matrix, with partial pivoting. Those of a singular one give no finite inverse.
class Factors {
public:
    explicit Factors(const Rows<double>& matrix) : lu_(matrix) {
        for (int step = 0; step < 2; ++step) {
            int pivot = step;
            for (int row = step + 1; row < 3; ++row)
                if (fabs(lu_[row][step]) > fabs(lu_[pivot][step])) pivot = row;
            std::swap(lu_[step], lu_[pivot]);
            std::swap(order_[step], order_[pivot]);
            if (lu_[step][step] == 0) continue;
            for (int row = step + 1; row < 3; ++row) {
                double& factor = lu_[row][step];
                factor = step == 0 ? factor * (1 / lu_[0][0]) : factor / lu_[1][1];
                for (int column = step + 1; column < 3; ++column)
                    lu_[row][column] -= factor * lu_[step][column];
            }
        }
    }

    double volume() const { return fabs(lu_[0][0] * lu_[1][1] * lu_[2][2]); }

    Vec3d inverse_column(int column) const {
        Vec3d x{{double(order_[0] == column), double(order_[1] == column), double(order_[2] == column)}};
        x[1] -= lu_[1][0] * x[0];
        x[2] = (x[2] - (lu_[2][0] * x[0] + lu_[2][1] * x[1])) * (1 / lu_[2][2]);
        x[1] = (x[1] - lu_[1][2] * x[2]) * (1 / lu_[1][1]);
        x[0] = (x[0] - (lu_[0][1] * x[1] + lu_[0][2] * x[2])) * (1 / lu_[0][0]);
        return x;
    }

private:
    Rows<double> lu_;
    int order_[3] = {0, 1, 2};
};

// The fractions are those in each cell rounded to a whole number of 1 / `steps_per_unit`. The batch's ptr
// need not be sound.
inline void write_fractions(const Batch& batch, double steps_per_unit, Vec3d* fractions, double* volumes) {
    for (int32_t structure = 0, atom = 0; structure < batch.num_structures; ++structure) {
        Rows<double> rounded, transposed;
        for (int row = 0; row < 3; ++row) {
            for (int axis = 0; axis < 3; ++axis) {
                transposed[axis][row] = batch.cells[structure][row][axis];
                rounded[row][axis] = rint(transposed[axis][row] * steps_per_unit) / steps_per_unit;
            }
        }
        volumes[structure] = Factors(transposed).volume();
        const Factors factors(rounded);
        const Rows<double> columns{
            {factors.inverse_column(0), factors.inverse_column(1), factors.inverse_column(2)}};
        for (; atom < lesser<int64_t>(batch.ptr[structure + 1], batch.num_atoms); ++atom)
            for (int axis = 0; axis < 3; ++axis)  // adding zero leaves no negative zero
                fractions[atom][axis] = 0.0 + dot(batch.positions[atom], columns[axis]);
    }
}

}  // namespace lazygraph::cpu
