//! Seeded properties of the safe API on the CPU backend: formats, validation and composition.

use coli_cuda::{
    AttentionShape, BackendKind, Cache, Config, Device, ErrorKind, Expert, Format, Input, Output,
    Routing, Runtime, Spec, Tensor, TensorStats, attention, expert_group, expert_mlp, matmul, moe,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};

const PRODUCT_TOLERANCE: f64 = 1e-5;
/// Host rows are cut into chunks of about 2 MiB. This many floats make more chunks than there are
/// lanes, so a lane is reused.
const MANY_CHUNKS_FLOATS: usize = 9 << 18;

/// Checks `property` on the same cases in every run, each with fresh devices and random data.
fn check<S: Strategy>(cases: u32, strategy: S, property: impl Fn(&mut Fixture, S::Value)) {
    let config = ProptestConfig { cases, failure_persistence: None, ..ProptestConfig::default() };
    let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let result =
        TestRunner::new_with_rng(config, rng).run(&(strategy, any::<u64>()), |(value, seed)| {
            property(&mut Fixture::new(seed), value);
            Ok(())
        });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

fn formats() -> impl Strategy<Value = Format> {
    prop_oneof![
        Just(Format::F32),
        Just(Format::Q8),
        Just(Format::Q4),
        Just(Format::Q2),
        (1..80usize).prop_map(|group| Format::Q4Grouped { group }),
    ]
}

fn specs() -> impl Strategy<Value = Spec> {
    (formats(), 1..70usize, 1..12usize)
        .prop_map(|(format, cols, rows)| Spec::new(format, cols, rows).unwrap())
}

/// A matrix as a caller packs it, and the values that this stands for.
#[derive(Default)]
struct Packed {
    weights: Vec<u8>,
    scales: Vec<f32>,
    values: Vec<f64>,
}

/// An expert's gate, up and down matrices.
struct Mlp([Tensor; 3]);

impl Mlp {
    fn expert(&self) -> Expert<'_> {
        Expert::new(&self.0[0], &self.0[1], &self.0[2]).unwrap()
    }

    fn apply(&self, x: &[f32]) -> Vec<f32> {
        let rows = x.len() / self.expert().width();
        output(x.len(), |y| expert_mlp(self.expert(), x.into(), y, rows)).unwrap()
    }
}

/// Three devices and a source of data.
struct Fixture {
    runtime: Runtime,
    state: u64,
}

impl Fixture {
    fn new(seed: u64) -> Self {
        let config = Config { backend: BackendKind::Cpu, ..Config::default() };
        Self { runtime: Runtime::new(&[0, 1, 2], &config).unwrap(), state: seed }
    }

    fn device(&self, index: usize) -> &Device {
        &self.runtime.devices()[index]
    }

    /// A linear congruential generator, of which only the high bits are used.
    fn below(&mut self, limit: usize) -> usize {
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (((self.state >> 32) * limit as u64) >> 32) as usize
    }

    /// Uniform in -1 to 1.
    fn float(&mut self) -> f32 {
        self.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0
    }

    fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.float()).collect()
    }

    /// Random bytes, padding bits included, read by the formats' definitions. Uses none of the
    /// library's sizes.
    fn packed(&mut self, spec: Spec) -> Packed {
        let (mut packed, cols) = (Packed::default(), spec.cols());
        let (decode, group): (fn(u8) -> Vec<i8>, _) = match spec.format() {
            Format::F32 => {
                for value in self.floats(cols * spec.rows()) {
                    packed.weights.extend(value.to_ne_bytes());
                    packed.values.push(value.into());
                }
                return packed;
            }
            Format::Q8 => (|byte| vec![byte as i8], cols),
            Format::Q4 => (nibbles, cols),
            Format::Q4Grouped { group } => (nibbles, group),
            Format::Q2 => (bit_pairs, cols),
        };
        // Keeps the values within -1 to 1 in every format.
        let peak = (1 << (8 / decode(0).len() - 1)) as f32;
        for _ in 0..spec.rows() {
            let mut levels = Vec::new();
            while levels.len() < cols {
                let byte = self.below(256) as u8;
                packed.weights.push(byte);
                levels.extend(decode(byte));
            }
            for levels in levels[..cols].chunks(group) {
                let scale = self.float() / peak;
                packed.scales.push(scale);
                packed
                    .values
                    .extend(levels.iter().map(|&level| f64::from(level) * f64::from(scale)));
            }
        }
        packed
    }

    fn upload(&mut self, device: usize, spec: Spec) -> (Tensor, Packed) {
        let packed = self.packed(spec);
        (self.device(device).upload(spec, &packed.weights, &packed.scales).unwrap(), packed)
    }

    /// A matrix in a random format.
    fn tensor(&mut self, device: usize, cols: usize, rows: usize) -> Tensor {
        let grouped = Format::Q4Grouped { group: 1 + self.below(cols) };
        let format = [Format::F32, Format::Q8, Format::Q4, Format::Q2, grouped][self.below(5)];
        self.upload(device, Spec::new(format, cols, rows).unwrap()).0
    }

    fn mlp(&mut self, device: usize, (width, hidden): (usize, usize)) -> Mlp {
        let shapes = [(width, hidden), (width, hidden), (hidden, width)];
        Mlp(shapes.map(|(cols, rows)| self.tensor(device, cols, rows)))
    }

    /// Experts dealt out over the first `devices` devices.
    fn mlps(&mut self, count: usize, devices: usize, shape: (usize, usize)) -> Vec<Mlp> {
        (0..count).map(|index| self.mlp(index % devices, shape)).collect()
    }

    /// Each device's tensor statistics and free memory.
    fn usage(&self) -> Vec<(TensorStats, usize)> {
        let devices = self.runtime.devices().iter();
        devices.map(|device| (device.stats(), device.mem_info().unwrap().free)).collect()
    }

    /// Asserts that `call` is refused, and changes neither the devices nor its `len` outputs.
    #[track_caller]
    fn refuses<T>(&self, len: usize, call: impl FnOnce(Output) -> coli_cuda::Result<T>) {
        let (before, mut y) = (self.usage(), vec![f32::NAN; len]);
        let kind = call(y.as_mut_slice().into()).err().map(|error| error.kind());
        assert_eq!(kind, Some(ErrorKind::InvalidInput));
        assert_eq!(self.usage(), before);
        assert!(y.iter().all(|value| value.is_nan()), "a refused call wrote to its output");
    }
}

fn nibbles(byte: u8) -> Vec<i8> {
    vec![(byte % 16) as i8 - 8, (byte / 16) as i8 - 8]
}

fn bit_pairs(byte: u8) -> Vec<i8> {
    [1, 4, 16, 64].map(|unit| (byte / unit % 4) as i8 - 2).into()
}

fn input(values: &[f32]) -> Input<'_> {
    values.into()
}

/// The `len` values that `call` writes. Any that it leaves out is NaN, which equals nothing.
fn output(
    len: usize,
    call: impl FnOnce(Output) -> coli_cuda::Result<()>,
) -> coli_cuda::Result<Vec<f32>> {
    let mut y = vec![f32::NAN; len];
    call(y.as_mut_slice().into()).map(|()| y)
}

#[track_caller]
fn assert_same(got: &[f32], want: &[f32]) {
    assert_eq!(got.len(), want.len());
    let difference = got.iter().zip(want).position(|(got, want)| got != want);
    assert_eq!(difference, None, "the outputs differ at this index");
}

#[track_caller]
fn assert_near(got: &[f32], want: &[f64]) {
    assert_eq!(got.len(), want.len());
    let error: f64 = got.iter().zip(want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
    let size: f64 = want.iter().map(|want| want * want).sum();
    let (error, size) = (error.sqrt(), size.sqrt());
    assert!(error <= PRODUCT_TOLERANCE * size, "an error of {error} in a result of size {size}");
}

/// Attention weights with a filled cache.
struct Context {
    kv_b: Tensor,
    shape: AttentionShape,
    latent: Vec<f32>,
    rope: Vec<f32>,
}

impl Context {
    fn new(fixture: &mut Fixture, dims: [usize; 5], tokens: usize) -> Self {
        let [heads, plain, rope, value, latent] = dims;
        Self {
            kv_b: fixture.tensor(0, latent, heads * (plain + value)),
            shape: AttentionShape { heads, plain, rope, value, latent, scale: 0.25 },
            latent: fixture.floats(tokens * latent),
            rope: fixture.floats(tokens * rope),
        }
    }

    /// The floats in one query, and in its result.
    fn widths(&self) -> (usize, usize) {
        let shape = self.shape;
        (shape.heads * (shape.plain + shape.rope), shape.heads * shape.value)
    }

    fn cache(&self, tokens: usize) -> Cache<'_> {
        let latent = input(&self.latent[..tokens * self.shape.latent]);
        Cache { latent, rope: input(&self.rope[..tokens * self.shape.rope]), tokens }
    }

    fn attend(&self, q: &[f32], tokens: usize) -> Vec<f32> {
        let (queries, cache) = (q.len() / self.widths().0, self.cache(tokens));
        let call = |y: Output| attention(&self.kv_b, self.shape, cache, q.into(), y, queries);
        output(queries * self.widths().1, call).unwrap()
    }
}

mod formats {
    use super::*;

    #[test]
    fn an_identity_input_reads_back_every_weight() {
        check(400, specs(), |fixture, spec| {
            let (tensor, packed) = fixture.upload(0, spec);
            let (cols, rows) = (spec.cols(), spec.rows());
            let x: Vec<_> = (0..cols * cols).map(|i| f32::from(i / cols == i % cols)).collect();
            let y = output(cols * rows, |y| matmul(&tensor, input(&x), y, cols)).unwrap();
            let transposed = (0..y.len()).map(|i| packed.values[i % rows * cols + i / rows] as f32);
            assert_same(&y, &transposed.collect::<Vec<_>>());
        });
    }

    fn assert_product(fixture: &mut Fixture, spec: Spec, rows: usize) {
        let ((tensor, packed), x) = (fixture.upload(0, spec), fixture.floats(rows * spec.cols()));
        let mut want = Vec::new();
        for x in x.chunks(spec.cols()) {
            let dot = |row: &[f64]| row.iter().zip(x).map(|(w, &x)| w * f64::from(x)).sum::<f64>();
            want.extend(packed.values.chunks(spec.cols()).map(dot));
        }
        assert_near(&output(want.len(), |y| matmul(&tensor, input(&x), y, rows)).unwrap(), &want);
    }

    #[test]
    fn products_match_a_plain_loop() {
        check(400, (specs(), 1..20usize), |fixture, (spec, rows)| {
            assert_product(fixture, spec, rows)
        });
    }

    #[test]
    fn products_match_a_plain_loop_across_chunks() {
        check(8, (formats(), 8..600usize), |fixture, (format, cols)| {
            assert_product(fixture, Spec::new(format, cols, 2).unwrap(), MANY_CHUNKS_FLOATS / cols);
        });
    }

    #[test]
    fn sizes_and_stats_count_the_packed_bytes() {
        check(200, vec(specs(), 1..8), |fixture, specs| {
            let (empty, mut tensors, mut bytes) = (fixture.usage(), Vec::new(), 0);
            for spec in specs {
                let (tensor, packed) = fixture.upload(1, spec);
                let sizes = (packed.weights.len(), size_of_val(&packed.scales[..]));
                assert_eq!((spec.weight_bytes(), spec.scale_bytes()), sizes);
                tensors.push(tensor);
                bytes += sizes.0 + sizes.1;
                assert_eq!(fixture.device(1).stats(), TensorStats { count: tensors.len(), bytes });
                assert_eq!(fixture.device(0).stats(), TensorStats::default());
            }
            drop(tensors);
            assert_eq!(fixture.usage(), empty);
        });
    }
}

mod validation {
    use super::*;

    /// Ways to get a size wrong: by a little, or by enough to overflow a product.
    #[derive(Clone, Copy, Debug)]
    enum Slip {
        Over(usize),
        Under,
        Huge(usize),
    }

    impl Slip {
        /// A wrong value for a size that is only a number.
        fn count(self, right: usize) -> usize {
            match self {
                Self::Over(extra) => right + extra,
                Self::Under => right.checked_sub(1).unwrap_or(1),
                Self::Huge(value) => value,
            }
        }

        /// A wrong length that an array can really have.
        fn len(self, right: usize) -> usize {
            if let Self::Huge(_) = self { 2 * right + 1 } else { self.count(right) }
        }
    }

    fn slips() -> impl Strategy<Value = Slip> {
        let huge = proptest::sample::select(vec![i32::MAX as usize, 1 << 32, 1 << 62, usize::MAX]);
        prop_oneof![(1..9usize).prop_map(Slip::Over), Just(Slip::Under), huge.prop_map(Slip::Huge)]
    }

    #[test]
    fn an_upload_needs_exact_lengths() {
        check(200, (specs(), slips()), |fixture, (spec, slip)| {
            let Packed { weights, scales, .. } = fixture.packed(spec);
            let device = fixture.device(0);
            fixture.refuses(0, |_| device.upload(spec, &vec![0; slip.len(weights.len())], &scales));
            fixture
                .refuses(0, |_| device.upload(spec, &weights, &vec![1.0; slip.len(scales.len())]));
        });
    }

    #[test]
    fn a_product_needs_exact_rows() {
        check(200, (specs(), 1..5usize, slips()), |fixture, (spec, rows, slip)| {
            let (tensor, x) = (fixture.upload(0, spec).0, fixture.floats(rows * spec.cols()));
            let (wrong_x, len) = (fixture.floats(slip.len(x.len())), rows * spec.rows());
            fixture.refuses(len, |y| matmul(&tensor, input(&wrong_x), y, rows));
            fixture.refuses(slip.len(len), |y| matmul(&tensor, input(&x), y, rows));
            fixture.refuses(len, |y| matmul(&tensor, input(&x), y, slip.count(rows)));
            fixture.refuses(0, |y| matmul(&tensor, input(&[]), y, 0));
        });
    }

    #[test]
    fn experts_need_one_shape_and_one_device() {
        check(200, (2..20usize, 2..20usize, slips()), |fixture, (width, hidden, slip)| {
            let (mlp, x) = (fixture.mlp(0, (width, hidden)), fixture.floats(2 * width));
            let (expert, [gate, up, down]) = (mlp.expert(), &mlp.0);
            for other in [
                fixture.mlp(0, (slip.len(width), hidden)),
                fixture.mlp(0, (width, slip.len(hidden))),
                fixture.mlp(1, (width, hidden)),
            ] {
                fixture.refuses(0, |_| Expert::new(gate, &other.0[1], down));
                fixture.refuses(0, |_| Expert::new(gate, up, &other.0[2]));
                let members = [(expert, 1), (other.expert(), 1)];
                fixture.refuses(x.len(), |y| expert_group(&members, input(&x), y));
            }
            fixture.refuses(x.len(), |y| expert_mlp(expert, input(&x), y, slip.count(2)));
            for rows in [&[][..], &[2, 0], &[1, slip.count(1)]] {
                let members: Vec<_> = rows.iter().map(|&rows| (expert, rows)).collect();
                fixture.refuses(x.len(), |y| expert_group(&members, input(&x), y));
            }
            let x = fixture.floats(65 * width);
            fixture.refuses(x.len(), |y| expert_group(&[(expert, 1); 65], input(&x), y));
        });
    }

    #[test]
    fn a_routing_must_fit_its_table_and_rows() {
        let bad_ids = prop_oneof![i32::MIN..-1, Just(-2), 1..=3, 4..=i32::MAX];
        check(
            200,
            (1..5usize, 1..5usize, bad_ids, slips()),
            |fixture, (tokens, top_k, id, slip)| {
                let (mlp, misfit) = (fixture.mlp(0, (6, 4)), fixture.mlp(0, (6, 5)));
                let table = [Some(mlp.expert()), None, Some(misfit.expert())];
                let (x, picks) = (fixture.floats(tokens * 6), tokens * top_k);
                let (ids, weights) = (vec![0; picks], fixture.floats(picks));
                let good = Routing { ids: &ids, weights: &weights, top_k };
                assert!(output(x.len(), |y| moe(&table, good, input(&x), y, tokens)).is_ok());

                let mut bad_ids = ids.clone();
                bad_ids[fixture.below(picks)] = id;
                for routing in [
                    Routing { ids: &bad_ids, ..good },
                    Routing { ids: &vec![0; slip.len(picks)], ..good },
                    Routing { weights: &vec![1.0; slip.len(picks)], ..good },
                    Routing { top_k: slip.count(top_k), ..good },
                ] {
                    fixture.refuses(x.len(), |y| moe(&table, routing, input(&x), y, tokens));
                }
                fixture.refuses(x.len(), |y| moe(&[], good, input(&x), y, tokens));
                fixture.refuses(x.len(), |y| moe(&table, good, input(&x), y, slip.count(tokens)));
                fixture.refuses(slip.len(x.len()), |y| moe(&table, good, input(&x), y, tokens));
            },
        );
    }

    #[test]
    fn attention_needs_every_dimension_right() {
        let dims = proptest::array::uniform5(1..7usize);
        check(200, (dims, 2..6usize, slips()), |fixture, (dims, tokens, slip)| {
            let context = Context::new(fixture, dims, tokens);
            let (shape, cache) = (context.shape, context.cache(tokens));
            let (q, len) =
                (fixture.floats(tokens * context.widths().0), tokens * context.widths().1);
            let refuses = |shape, cache, queries, len| {
                fixture.refuses(len, |y| {
                    attention(&context.kv_b, shape, cache, input(&q), y, queries)
                });
            };
            for shape in [
                AttentionShape { heads: slip.count(shape.heads), ..shape },
                AttentionShape { plain: slip.count(shape.plain), ..shape },
                AttentionShape { rope: slip.count(shape.rope), ..shape },
                AttentionShape { value: slip.count(shape.value), ..shape },
                AttentionShape { latent: slip.count(shape.latent), ..shape },
                AttentionShape { scale: f32::NAN, ..shape },
            ] {
                refuses(shape, cache, tokens, len);
            }
            let shorter = context.cache(tokens - 1);
            for cache in [
                shorter,
                Cache { latent: shorter.latent, ..cache },
                Cache { rope: shorter.rope, ..cache },
                Cache { tokens: slip.count(tokens), ..cache },
            ] {
                refuses(shape, cache, tokens, len);
            }
            refuses(shape, cache, slip.count(tokens), len);
            refuses(shape, cache, tokens, slip.len(len));
        });
    }
}

mod composition {
    use super::*;

    /// Runs a group whose experts take the given rows of `x`, and each expert alone.
    fn assert_group(fixture: &mut Fixture, shape: (usize, usize), rows: &[usize], x: &[f32]) {
        let mlps = fixture.mlps(rows.len(), 1, shape);
        let members: Vec<_> = mlps.iter().map(Mlp::expert).zip(rows.iter().copied()).collect();
        let mut want = Vec::new();
        for (mlp, rows) in mlps.iter().zip(rows) {
            want.extend(mlp.apply(&x[want.len()..][..rows * shape.0]));
        }
        assert_same(&output(x.len(), |y| expert_group(&members, x.into(), y)).unwrap(), &want);
    }

    #[test]
    fn a_group_equals_its_experts_one_by_one() {
        check(100, ((1..24usize, 1..24usize), vec(1..5usize, 1..=64)), |fixture, (shape, rows)| {
            let x = fixture.floats(rows.iter().sum::<usize>() * shape.0);
            assert_group(fixture, shape, &rows, &x);
        });
    }

    #[test]
    fn a_group_on_copies_of_one_token_equals_its_experts() {
        check(50, ((1..24usize, 1..24usize), 1..=64usize), |fixture, (shape, count)| {
            let x = fixture.floats(shape.0).repeat(count);
            assert_group(fixture, shape, &vec![1; count], &x);
        });
    }

    #[test]
    fn a_group_equals_its_experts_across_chunks() {
        check(4, (200..600usize, vec(1..100usize, 5..12)), |fixture, (width, shares)| {
            let unit = (MANY_CHUNKS_FLOATS / width).div_ceil(shares.iter().sum());
            let rows: Vec<_> = shares.iter().map(|share| share * unit).collect();
            let x = fixture.floats(rows.iter().sum::<usize>() * width);
            assert_group(fixture, (width, 2), &rows, &x);
        });
    }

    /// Compares a routed layer with the weighted sum of its experts, run one pick at a time.
    fn assert_layer(fixture: &mut Fixture, mlps: &[Mlp], ids: &[i32], top_k: usize) {
        let (width, tokens) = (mlps[0].expert().width(), ids.len() / top_k);
        let (x, weights) = (fixture.floats(tokens * width), fixture.floats(ids.len()));
        let mut want = vec![0.0; x.len()];
        for (pick, &id) in ids.iter().enumerate().filter(|&(_, &id)| id >= 0) {
            let start = pick / top_k * width;
            let term = mlps[id as usize].apply(&x[start..][..width]);
            for (sum, value) in want[start..].iter_mut().zip(term) {
                *sum += f64::from(weights[pick]) * f64::from(value);
            }
        }
        let table: Vec<_> = mlps.iter().map(|mlp| Some(mlp.expert())).chain([None]).collect();
        let routing = Routing { ids, weights: &weights, top_k };
        assert_near(
            &output(x.len(), |y| moe(&table, routing, input(&x), y, tokens)).unwrap(),
            &want,
        );
    }

    /// Picks among `count` experts and the skip, with repeats.
    fn random_ids(fixture: &mut Fixture, picks: usize, count: usize) -> Vec<i32> {
        (0..picks).map(|_| fixture.below(count + 1) as i32 - 1).collect()
    }

    #[test]
    fn a_layer_equals_the_weighted_sum() {
        let cases = ((4..24usize, 1..24usize), 1..10usize, 1..=3usize, 1..10usize, 1..6usize);
        check(300, cases, |fixture, (shape, count, devices, tokens, top_k)| {
            let mlps = fixture.mlps(count, devices, shape);
            let ids = random_ids(fixture, tokens * top_k, count);
            assert_layer(fixture, &mlps, &ids, top_k);
        });
    }

    #[test]
    fn a_layer_routes_to_more_experts_than_a_group_holds() {
        check(
            20,
            (65..150usize, 1..=3usize, any::<bool>()),
            |fixture, (each, devices, one_token)| {
                let count = each * devices;
                let mlps = fixture.mlps(count, devices, (9, 5));
                let mut ids = random_ids(fixture, count, count);
                ids.extend((0..count as i32).rev());
                assert_layer(fixture, &mlps, &ids, if one_token { ids.len() } else { 2 });
            },
        );
    }

    #[test]
    fn a_layer_equals_the_weighted_sum_across_chunks() {
        // A layer's chunks are bounded by picks and not by bytes.
        const PICKS: usize = 150_000;
        for devices in [1, 3] {
            check(2, 1..9usize, |fixture, top_k| {
                let mlps = fixture.mlps(5, devices, (4, 2));
                let ids = random_ids(fixture, PICKS.next_multiple_of(top_k), mlps.len());
                assert_layer(fixture, &mlps, &ids, top_k);
            });
        }
    }

    fn assert_causal(fixture: &mut Fixture, dims: [usize; 5], earlier: usize, queries: usize) {
        let context = Context::new(fixture, dims, earlier + queries);
        let q = fixture.floats(queries * context.widths().0);
        let singles = q.chunks(context.widths().0).zip(earlier + 1..);
        let want: Vec<_> = singles.flat_map(|(q, tokens)| context.attend(q, tokens)).collect();
        assert_same(&context.attend(&q, earlier + queries), &want);
    }

    #[test]
    fn a_causal_batch_equals_single_queries() {
        let cases = (proptest::array::uniform5(1..10usize), 0..20usize, 1..12usize);
        check(200, cases, |fixture, (dims, earlier, queries)| {
            assert_causal(fixture, dims, earlier, queries);
        });
    }

    #[test]
    fn a_causal_batch_equals_single_queries_across_chunks() {
        check(3, (0..20usize, 270..330usize), |fixture, (earlier, queries)| {
            // Wide results make many chunks out of few queries.
            let value = MANY_CHUNKS_FLOATS / 256;
            assert_causal(fixture, [1, 3, 2, value, 2], earlier, queries);
        });
    }
}
