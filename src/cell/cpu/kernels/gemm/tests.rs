use super::{
    super::{
        simd::Narrow,
        testing::{BLOCKINGS, Buffer, Element, for_each_set_and_type},
    },
    *,
};

/// Holds `multiply` to exact answers, with A lying both ways, with and without `accumulate`, and with B in each format.
/// B has `b_columns`.
fn assert_exact<T: Element, S: Simd>([m, n, k]: [usize; 3], b_columns: usize, multiply: impl Fn(Gemm<T>)) {
    let wide = [(false, false, None), (false, true, None), (true, false, None), (true, true, None)];
    let narrow = [(false, false, Some(Narrow::F16)), (false, true, Some(Narrow::Bf16))];
    let narrow = narrow.into_iter().filter(|_| size_of::<T>() == size_of::<f32>());
    for (is_transposed, accumulate, narrow) in wide.into_iter().chain(narrow) {
        let mut a = Buffer::<T>::exact(m, k, 1);
        let mut b = Buffer::exact(k, b_columns, 2);
        let before = Buffer::<T>::exact(m, n, 3);
        let mut transposed = Buffer::of(k, m, |row, column| a.get(column, row));
        let mut c = if accumulate { Buffer::exact(m, n, 3) } else { Buffer::unwritten(m, n) };
        let of_a =
            if is_transposed { OperandA::transposed(transposed.matrix()) } else { OperandA::row_major(a.matrix()) };
        let mut bits = Vec::new();
        let of_b = narrow.map_or(b.matrix().into(), |narrow| {
            bits.extend((0..k * b_columns).map(|index| narrow.round(b.get(0, index) as f32)));
            Stored::of_narrow(bits.as_mut_ptr(), bits.len(), b_columns, narrow)
        });
        let whole = c.matrix();
        multiply(Gemm {
            m,
            n,
            k,
            a: of_a,
            b: OperandB::in_place::<S>(of_b),
            c: whole.into(),
            addend: accumulate.then_some(whole),
        });
        let start = |row, column| if accumulate { before.get(row, column) } else { 0.0 };
        let expected =
            |row, column| (0..k).fold(start(row, column), |sum, step| sum + a.get(row, step) * b.get(step, column));
        c.assert_near(
            expected,
            0.0,
            &format!("{m}x{n}x{k}, transposed {is_transposed}, accumulate {accumulate}, {narrow:?}"),
        );
    }
}

#[test]
fn the_micro_kernel_is_exact_at_every_tile_size() {
    fn test<T: Element, S: Simd>(simd: S) {
        let lanes = lanes::<T, S>();
        for (panel_vectors, vectors) in (1..=4).flat_map(|panel_vectors| (1..=9).map(move |n| (panel_vectors, n))) {
            for (m, n) in (1..=mr::<S>(panel_vectors)).flat_map(|m| [(m, vectors * lanes), (m, vectors * lanes - 1)]) {
                assert_exact::<T, S>([m, n, 19], vectors * lanes, |gemm| {
                    let b = OperandB { vectors: panel_vectors, panel_stride: panel_vectors * lanes, ..gemm.b };
                    // SAFETY: the buffers have these sizes, and B's rows are whole vectors.
                    unsafe { Gemm { b, ..gemm }.row_of_tiles(simd, &mut Prefetch::nothing()) }
                });
            }
        }
    }
    for_each_set_and_type!(test);
}

#[test]
fn a_product_is_exact_whether_packed_streamed_or_in_place() {
    fn test<T: Element, S: Simd>(simd: S) {
        let sizes = [1, 2, 13, 37]
            .into_iter()
            .flat_map(|m| [1, 23, 48, 211].map(|n| [m, n, 70]))
            .chain([[5, 23, 1], [1, 48, 1]]);
        for (size, blocking) in sizes.flat_map(|size| BLOCKINGS.map(|blocking| (size, blocking))) {
            // SAFETY: the buffers have these sizes.
            assert_exact::<T, S>(size, size[1], |gemm| unsafe { gemm.run(simd, blocking) });
        }
    }
    for_each_set_and_type!(test);
}
