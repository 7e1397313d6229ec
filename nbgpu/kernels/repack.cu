// Copies arrays that a kernel cannot take as they lie into C order.
#include "common.cuh"

// The copy has `pitch` elements from row to row. A thread writes `Width` of them, and zeros in a row's padding.
// Where the source `IsTransposed`, neighbouring threads take neighbouring rows, so that their reads still coalesce.
template <typename T, typename Out, int Rank, int Width, bool IsTransposed, typename Index>
struct Copy {
  long long shape[Rank], strides[Rank], pitch, pieces;

  __device__ void move_piece(const void* from, void* to, long long piece) const {
    if (piece >= pieces) return;
    Index rest = piece;
    auto take = [&](Index size) {
      Index index = rest % size;
      return rest /= size, index;
    };
    long long rows = shape[Rank - 2], columns = shape[Rank - 1], row, column;
    if constexpr (IsTransposed) row = take(rows), column = take(pitch / Width);
    else column = take(pitch / Width), row = take(rows);
    column *= Width;
    Out* destination = static_cast<Out*>(to) + (rest * rows + row) * pitch + column;
    const T* source = static_cast<const T*>(from) + row * strides[Rank - 2] + column * strides[Rank - 1];
#pragma unroll
    for (int axis = Rank - 3; axis >= 0; axis--) source += take(shape[axis]) * strides[axis];

    wait_for_previous_kernel();
    gpu::Vector<Out, Width> values = {};
#pragma unroll
    for (int i = 0; i < Width; i++) {
      if (column + i < columns) values[i] = Out(source[i * strides[Rank - 1]]);
    }
    gpu::store<Width>(destination, values);
  }
};

// A launch takes longer than a small copy, so one makes two. The second may have no pieces.
template <typename First, typename Second>
__global__ void repack(const void* first_from, void* first_to, const void* second_from, void* second_to, First first,
                       Second second) {
  long long piece = gpu::global_idx().x;
  if (piece < first.pieces) first.move_piece(first_from, first_to, piece);
  else second.move_piece(second_from, second_to, piece - first.pieces);
}
