// Blocks each keep some columns of the recurrent weights in shared memory. The grid's x divides the
// columns. Its y divides the batch's tiles of rows among groups, which never wait for each other.
//
// A step takes a block's tiles in rounds. Where a round has fewer tiles than there are warps, they share
// each tile's sum. Their parts meet in shared memory, and then a thread finishes each element.

// For each thread. Doubles leave no registers for a second.
template <typename T>
constexpr int ELEMENTS_IN_A_ROUND = sizeof(T) == 8 ? 1 : 2;

// What a thread does in one round, which is the same at every step.
template <Pass PASS, typename T>
struct Round {
  using Share = BlockShare<PASS, T>;
  using Sum = LltmSum<T>;
  static constexpr int NO_ROW = 0x7fffffff, MOST_TILES = ELEMENTS_IN_A_ROUND<T> * Share::THREADS / Share::TILE_ELEMENTS;

  struct Element {
    int row = NO_ROW, column;
    const Sum* partial;
    T* operand;
    Sum* carried;
  } elements[ELEMENTS_IN_A_ROUND<T>];
  int slices, top_row, chunks;
  const Pack<T>* weights[Share::Tile::LANE_STRIPS];
  const Pack<T>* operand;
  // The next round's first tile, and that tile's first row.
  int next_tile, next_row;

  __device__ Round(const Share& share, int batch, unsigned first_tile) {
    const unsigned across = divide_up(share.strips, Share::Tile::STRIPS), warp = threadIdx.x / 32;
    const unsigned tiles = across * divide_up(batch - Share::top_row(0), gridDim.y * TILE_ROWS);
    const unsigned count = min(min(share.workers, MOST_TILES), tiles - first_tile);
    next_tile = first_tile + count;
    next_row = Share::top_row(next_tile / across);
    slices = min(share.workers / count, share.chunks);

    const unsigned tile = first_tile + warp / slices, slice = warp % slices, first_chunk = slice * share.chunks / slices;
    top_row = tile < next_tile ? Share::top_row(tile / across) : NO_ROW;
    chunks = (slice + 1) * share.chunks / slices - first_chunk;
#pragma unroll
    for (int own = 0; own < Share::Tile::LANE_STRIPS; ++own) {
      // Strips past the end repeat the last one.
      const int strip = min(tile % across * Share::Tile::STRIPS + Share::Tile::strip(own), share.strips - 1);
      weights[own] = share.weights + strip * share.strip_packs + first_chunk * Share::OF_STRIP;
    }
    operand = share.chunk(top_row, first_chunk * Share::CHUNK)->operands[0][0] + Share::Tile::first_slot();
#pragma unroll
    for (int n = 0; n < ELEMENTS_IN_A_ROUND<T>; ++n) {
      const unsigned index = n * Share::THREADS + threadIdx.x, within = index % Share::TILE_ELEMENTS;
      const unsigned place = index / Share::TILE_ELEMENTS, tile = first_tile + place;
      const int row = Share::top_row(tile / across) + within / Share::COLUMNS;
      const int column = share.first_column + tile % across * Share::COLUMNS + within % Share::COLUMNS;
      elements[n] = {place < count && column < share.end_column ? row : NO_ROW, column,
                     &share.partials[place * slices][0][within], share.operand(row, column), share.carried(row, column)};
    }
  }

  // Gives a value to the product of that step.
  __device__ static void publish(const Element& element, int step, int operand, Sum value) {
    element.operand[Share::packs_to(step, operand) * Pack<T>::SIZE] = value;
  }
};

// One step of the batch's first `rows`, of which `multiplied_rows` have a product. For each element, `load`
// asks for the rest of what it needs, `finish` publishes what other blocks wait for, and `store` does the rest.
// So only `finish` lies between the product and the arrival.
template <Pass PASS, typename T, typename Group, typename Load, typename Finish, typename Store>
__device__ __forceinline__ void run_step(const BlockShare<PASS, T>& share, const Round<PASS, T>& first_round, Group& group,
                                         int batch, int step, int rows, int multiplied_rows, Load load, Finish finish,
                                         Store store) {
  using Share = BlockShare<PASS, T>;
  Round<PASS, T> round = first_round;
  for (bool is_first = true;; is_first = false) {
    decltype(load(round.elements[0])) loaded[ELEMENTS_IN_A_ROUND<T>];
#pragma unroll
    for (int n = 0; n < ELEMENTS_IN_A_ROUND<T>; ++n) {
      if (round.elements[n].row < rows) loaded[n] = load(round.elements[n]);
    }
    if (is_first) {
      group.wait();
    } else {
      __syncthreads();
    }
    if (round.top_row < multiplied_rows) share.multiply(round.weights, round.operand + Share::packs_to(step, 0), round.chunks);
    __syncthreads();
    LltmSum<T> products[ELEMENTS_IN_A_ROUND<T>][Share::RESULTS] = {};
    decltype(finish(round.elements[0], loaded[0], products[0])) finished[ELEMENTS_IN_A_ROUND<T>];
#pragma unroll
    for (int n = 0; n < ELEMENTS_IN_A_ROUND<T>; ++n) {
      if (round.elements[n].row >= rows) continue;
      const int parts = round.elements[n].row < multiplied_rows ? round.slices : 0;
#pragma unroll
      for (int line = 0; line < GRID_WARPS * Share::RESULTS; ++line) {
        const bool is_written = line / Share::RESULTS < parts;
        products[n][line % Share::RESULTS] += is_written ? round.elements[n].partial[line * Share::TILE_ELEMENTS] : 0;
      }
      finished[n] = finish(round.elements[n], loaded[n], products[n]);
    }
    const bool is_last = round.next_row >= rows;
    if (is_last) group.arrive();
#pragma unroll
    for (int n = 0; n < ELEMENTS_IN_A_ROUND<T>; ++n) {
      if (round.elements[n].row < rows) store(round.elements[n], finished[n]);
    }
    if (is_last) return;
    round = Round<PASS, T>(share, batch, round.next_tile);
  }
}

template <typename Group, typename T>
__device__ __forceinline__ void forward_across(const LltmSequenceForward<T>& a) {
  using Sum = LltmSum<T>;
  using Element = typename Round<Pass::FORWARD, T>::Element;
  struct Loaded {
    Projected<T> projected;
    Sum cell;
  };
  const BlockShare<Pass::FORWARD, T> share(a);
  share.clear_operands(a.old_h, a.batch, a.state);
  Group group(share.count(), a.scratch);
  share.load_weights(a);
  const Round<Pass::FORWARD, T> first_round(share, a.batch, 0);
  const int steps = steps_of_row(a, share.top_row(0));
  long long first_row = 0, end_row = a.batch;
  for (int step = 0; step < steps; ++step) {
    const long long next_end_row = rows_before(a, step + 2);
    const auto load = [&](const Element& at) -> Loaded {
      if (step == 0) *at.carried = a.old_cell[(long long)at.row * a.state + at.column];
      return {ForwardPlace<T>(a, first_row + at.row, at.column).load(), *at.carried};
    };
    const auto finish = [&](const Element& at, const Loaded& loaded, const Sum(&product)[3]) {
      const T(&projected)[3] = loaded.projected.gate;
      const auto next = activate(product[0] + projected[0], product[1] + projected[1], product[2] + projected[2], loaded.cell);
      first_round.publish(at, step + 1, 0, next.h);
      return next;
    };
    const auto store = [&](const Element& at, const Activated<Sum>& next) {
      *at.carried = next.cell;
      ForwardPlace<T>(a, first_row + at.row, at.column).store(next);
      if (at.row >= next_end_row - end_row) a.new_cell[(long long)at.row * a.state + at.column] = next.cell;
    };
    const int rows = end_row - first_row;
    run_step(share, first_round, group, a.batch, step, rows, rows, load, finish, store);
    first_row = end_row;
    end_row = next_end_row;
  }
  group.leave();
}

template <typename Group, typename T>
__device__ __forceinline__ void backward_across(const LltmSequenceBackward<T>& a) {
  using Sum = LltmSum<T>;
  using Element = typename Round<Pass::BACKWARD, T>::Element;
  struct Loaded {
    Incoming<T> incoming;
    Sum grad_cell;
  };
  const BlockShare<Pass::BACKWARD, T> share(a);
  share.clear_operands(nullptr, a.batch, a.state);
  Group group(share.count(), a.scratch);
  share.load_weights(a);
  const Round<Pass::BACKWARD, T> first_round(share, a.batch, 0);
  const int steps = steps_of_row(a, share.top_row(0));
  long long first_row = rows_before(a, steps - 1), end_row = rows_before(a, steps);
  int later_rows = 0;
  // Step -1 is the product alone, which gives d_old_h.
  for (int step = steps - 1; step >= (a.d_old_h ? -1 : 0); --step) {
    const long long earlier_first_row = rows_before(a, step - 1);
    const auto load = [&](const Element& at) -> Loaded {
      if (step < 0) return {};
      if (at.row >= later_rows) *at.carried = lltm_read(a.grad_cell, at.row, at.column);
      return {BackwardPlace<T>(a, step, first_row, at.row, at.column).load(), *at.carried};
    };
    const auto finish = [&](const Element& at, const Loaded& loaded, const Sum(&product)[1]) {
      const Derivatives<Sum> d = differentiate(loaded.incoming.slopes, loaded.incoming.grad_h + product[0], loaded.grad_cell);
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) first_round.publish(at, step - 1, gate, d.gate[gate]);
      if (step < 0) a.d_old_h[(long long)at.row * a.state + at.column] = product[0];
      return d;
    };
    const auto store = [&](const Element& at, const Derivatives<Sum>& d) {
      if (step < 0) return;
      *at.carried = d.cell;
      BackwardPlace<T>(a, step, first_row, at.row, at.column).store(d);
      if (step == 0 && a.d_old_cell) a.d_old_cell[(long long)at.row * a.state + at.column] = d.cell;
    };
    const int rows = step < 0 ? a.batch : end_row - first_row;
    run_step(share, first_round, group, a.batch, step, rows, later_rows, load, finish, store);
    later_rows = rows;
    end_row = first_row;
    first_row = earlier_first_row;
  }
  group.leave();
}
