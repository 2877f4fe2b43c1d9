// 16 bytes, the widest load that a thread has.

// 16-bit values stay in pairs, as tensor cores take them.
template <typename T, int BYTES = sizeof(T)>
struct WordOf {
  using Type = T;
};
template <typename T>
struct WordOf<T, 2> {
  using Type = unsigned;
};

template <typename T>
struct alignas(16) Pack {
  using Word = typename WordOf<T>::Type;
  static constexpr int SIZE = 16 / sizeof(T), WORDS = 16 / sizeof(Word);
  Word word[WORDS];
};

// `count` values that lie `stride` apart, and then zeros.
template <typename T>
__device__ __forceinline__ Pack<T> gather_pack(const T* source, long long stride, int count) {
  Pack<T> pack = {};
#pragma unroll
  for (int n = 0; n < Pack<T>::SIZE; ++n) {
    if constexpr (sizeof(T) == 2) {
      pack.word[n / 2] |= (n < count ? unsigned(source[n * stride].bits) : 0u) << n % 2 * 16;
    } else {
      pack.word[n] = n < count ? source[n * stride] : T(0);
    }
  }
  return pack;
}

// With ALIGNED, the pack is whole and on a 16-byte boundary.
template <bool ALIGNED, typename T>
__device__ __forceinline__ Pack<T> load_pack(const T* source, int count) {
  return ALIGNED ? *reinterpret_cast<const Pack<T>*>(source) : gather_pack(source, 1, count);
}

// The same for a pack that may lie wholly outside its tensor.
template <bool ALIGNED, typename T>
__device__ __forceinline__ Pack<T> load_pack_or_zeros(const T* source, int count) {
  return count > 0 ? load_pack<ALIGNED>(source, count) : Pack<T>{};
}

template <typename T>
__device__ __forceinline__ void add_product(T& sum, const Pack<T>& left, const Pack<T>& right) {
#pragma unroll
  for (int n = 0; n < Pack<T>::SIZE; ++n) sum += left.word[n] * right.word[n];
}

template <typename T, typename... Pointers>
__device__ __forceinline__ bool packs_are_aligned(int features, int state, Pointers... pointers) {
  return (features | state) % Pack<T>::SIZE == 0 && (reinterpret_cast<size_t>(pointers) | ...) % 16 == 0;
}

// A row of [old_h, input] is cut into pieces of SIZE, none of which straddles the two. No joined copy is made.
template <int SIZE>
struct Piece {
  bool in_state;
  int width;          // Of the tensor that it lies in.
  int offset;         // Its first column there.
  int count;          // Columns from there to the end of the row.
  int weight_column;  // Its first column in the weights.

  __device__ static int in_row(int features, int state) { return divide_up(state, SIZE) + divide_up(features, SIZE); }

  __device__ Piece(int index, int features, int state) {
    const int in_state_count = divide_up(state, SIZE);
    in_state = index < in_state_count;
    width = in_state ? state : features;
    offset = (in_state ? index : index - in_state_count) * SIZE;
    count = width - offset;
    weight_column = in_state ? offset : state + offset;
  }
};
