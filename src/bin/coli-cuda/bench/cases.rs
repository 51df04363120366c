//! What `bench` times: the named cases.

use std::time::Duration;

use coli_cuda::Format::{self, E8, F32, Fp8, Mxfp4, Q2, Q4, Q8};
use coli_cuda::{Activation, CacheType, Gate, MlaShape, Pairing, Spec};

use crate::array_ops::{ArrayOp, Kind};
use crate::attend_op::AttendOp;
use crate::data::{G64, GLM_ATTENTION, Picks, attention_shape, kv_b_spec, spec, whole_blocks};

const ROUTED_EXPERTS: usize = 64;
/// Those of Qwen3-30B-A3B.
pub const TABLE_EXPERTS: usize = 128;
pub const TOP_K: usize = 8;
/// Powers of two, the sizes just past them, where a tile is almost empty, and some between.
const SWEEP_ROWS: [usize; 33] = [
    1, 2, 3, 4, 5, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 257, 384, 512,
    513, 768, 1024, 1025, 1536, 2048, 2049, 3072, 4096,
];

const SMALL_CALLS: [(&str, SmallCall); 15] = [
    ("pipe_gemm", SmallCall::Gemm),
    ("pipe_rmsnorm", SmallCall::RmsNorm),
    ("pipe_rope_base", SmallCall::Rope),
    ("pipe_add", SmallCall::Add),
    ("pipe_silu_mul", SmallCall::SiluMul),
    ("pipe_copy2d", SmallCall::Copy2d),
    ("pipe_peer_copy", SmallCall::PeerCopy),
    ("pipe_upload", SmallCall::Upload),
    ("pipe_upload behind work", SmallCall::UploadBehindWork),
    ("expert_group_resident_issue", SmallCall::ResidentIssue),
    ("pipe_scratch", SmallCall::Scratch),
    ("tensor_bytes", SmallCall::TensorBytes),
    ("tensor_device", SmallCall::TensorDevice),
    ("tensor_upload filled", SmallCall::FilledUpload),
    ("stats", SmallCall::Stats),
];

/// A call that only queues work or answers a query, so that what it costs is host time.
#[derive(Clone, Copy, PartialEq)]
pub enum SmallCall {
    Gemm,
    RmsNorm,
    Rope,
    Add,
    SiluMul,
    Copy2d,
    PeerCopy,
    Upload,
    /// An upload while the device is busy, which should not wait for it.
    UploadBehindWork,
    ResidentIssue,
    Scratch,
    TensorBytes,
    TensorDevice,
    /// `tensor_upload` on a handle that is set.
    FilledUpload,
    Stats,
}

/// The sizes of a run.
#[derive(Clone, Copy)]
pub struct Scale {
    /// Divides every dimension of GLM-5.2, the context length and the time spent.
    divisor: usize,
    max_rows: usize,
}

impl Scale {
    pub const FULL: Self = Self { divisor: 1, max_rows: usize::MAX };
    pub const SMALL: Self = Self { divisor: 32, max_rows: 24 };

    /// How many sets of `bytes` bytes it takes for none to be still in a cache when its turn comes.
    pub fn copies(self, bytes: usize) -> usize {
        (400_000_000 / self.divisor.pow(2)).div_ceil(bytes)
    }

    /// The time to spend on one case.
    pub fn budget(self, sweep: bool) -> Duration {
        Duration::from_millis(if sweep { 25 } else { 150 }) / self.divisor as u32
    }

    fn spec(self, format: Format, cols: usize, rows: usize) -> Spec {
        spec(format, whole_blocks(cols / self.divisor, &[format]), rows / self.divisor)
    }

    fn expert(self, format: Format) -> [Spec; 2] {
        [self.spec(format, 6144, 2048), self.spec(format, 2048, 6144)]
    }

    fn projection(self, format: Format, projection: Projection) -> Spec {
        match projection {
            Projection::Up => self.spec(format, 4096, 14336),
            Projection::Down => self.spec(format, 14336, 4096),
        }
    }

    fn matmul(self, place: Place, format: Format, rows: usize) -> Case {
        let operation = Operation::Matmul(self.spec(format, 16384, 6144), None);
        Case::batch(place, &format!("matmul {format}"), rows.min(self.max_rows), operation)
    }

    fn gguf(self, format: Format, projection: Projection, rows: usize) -> Case {
        let suffix = if projection == Projection::Down { " down" } else { "" };
        let title = format!("gguf {}{suffix}", format.to_string().trim_start_matches("gguf_"));
        let operation = Operation::Matmul(self.projection(format, projection), None);
        Case::batch(Place::Resident, &title, rows.min(self.max_rows), operation)
    }

    fn outliers(self, columns: Outliers, rows: usize) -> Case {
        let operation = Operation::Matmul(self.spec(Q4, 16384, 6144), Some(columns));
        Case::batch(Place::Resident, columns.title(), rows.min(self.max_rows), operation)
    }

    /// A shorter row, where they take a larger share.
    fn up_outliers(self, format: Format, columns: Option<Outliers>, rows: usize) -> Case {
        let kind = columns.map_or("no outliers", Outliers::title);
        let operation = Operation::Matmul(self.projection(format, Projection::Up), columns);
        let title = format!("up {format} {kind}");
        Case::batch(Place::Resident, &title, rows.min(self.max_rows), operation)
    }

    fn expert_mlp(self, format: Format, rows: usize) -> Case {
        let rows = rows.min(self.max_rows);
        let operation = Operation::Experts(self.expert(format), vec![rows as i32]);
        Case::batch(Place::Host, &format!("expert {format}"), rows, operation)
    }

    /// Experts whose row counts are `pattern`, `repeats` times over. The name gives their mean.
    fn group(self, format: Format, pattern: &[usize], repeats: usize) -> Case {
        let counts: Vec<_> =
            pattern.repeat(repeats).iter().map(|&rows| rows.min(self.max_rows) as i32).collect();
        let rows = counts.iter().sum::<i32>() as usize;
        let series = format!("group {format}");
        let name = format!("{series} {}x{}", counts.len(), rows as f64 / counts.len() as f64);
        let operation = Operation::Experts(self.expert(format), counts);
        Case { name, series, rows, place: Place::Host, operation }
    }

    fn moe(self, place: Place, format: Format, tokens: usize) -> Case {
        let tokens = tokens.min(self.max_rows);
        let mut picks = Picks::random(tokens, ROUTED_EXPERTS, TOP_K);
        // Only the experts that are picked are uploaded, so they are numbered without gaps.
        let picked: Vec<_> =
            (0..ROUTED_EXPERTS as i32).filter(|id| picks.ids.contains(id)).collect();
        for id in &mut picks.ids {
            *id = picked.partition_point(|other| other < id) as i32;
        }
        let operation = Operation::Moe { specs: self.expert(format), experts: picked.len(), picks };
        Case::batch(place, &format!("moe {format}"), tokens, operation)
    }

    /// Qwen3-30B-A3B's layer from its norm on, or without a format just the router.
    fn routed(self, format: Option<Format>, tokens: usize) -> Case {
        let specs = format.map(|format| {
            let [width, hidden] =
                [2048, 768].map(|cols| whole_blocks(cols / self.divisor, &[format]));
            [spec(format, width, hidden), spec(format, hidden, width)]
        });
        let title = format.map_or("route".to_owned(), |format| format!("routed {format}"));
        let operation = Operation::Routed { width: 2048 / self.divisor, specs };
        Case::batch(Place::Resident, &title, tokens.min(self.max_rows), operation)
    }

    fn attention(self, place: Place, heads: usize, queries: usize, tokens: usize) -> Case {
        let shape = attention_shape(heads, GLM_ATTENTION.map(|size| size / self.divisor));
        let tokens = tokens / self.divisor;
        let operation = Operation::Attention { kv_b: kv_b_spec(Q4, &shape), shape, tokens };
        let title = format!("attention H={heads} T={tokens}");
        Case::batch(place, &title, queries.min(self.max_rows), operation)
    }

    /// `pipe_attend`, at the sizes of Llama-3-8B and of GLM-5.2.
    fn attend(self) -> Vec<Case> {
        let [nope_dim, rope, value, latent] = GLM_ATTENTION.map(|size| size / self.divisor);
        let grouped = AttendOp::step(32, 8, [128; 2], 0);
        let absorbed = Some([nope_dim, value]);
        let absorbed = AttendOp { absorbed, ..AttendOp::step(64, 1, [rope, latent], 0) };
        let mut ops = Vec::new();
        for (step, queries, tokens) in [(grouped, 4096, 4096), (absorbed, 512, 2048)] {
            for tokens in [4096, 32768] {
                ops.extend([None, Some(16)].map(|page_tokens| AttendOp {
                    tokens,
                    page_tokens,
                    ..step
                }));
            }
            ops.extend([
                AttendOp { tokens: 32768, element: CacheType::Bf16, ..step },
                AttendOp { tokens: 4096, sequences: 16, page_tokens: Some(16), ..step },
                AttendOp { tokens, queries, ..step },
            ]);
        }
        let case = |op: AttendOp| {
            let (tokens, queries) = (op.tokens / self.divisor, op.queries.min(self.max_rows));
            let op = AttendOp { tokens, queries, ..op };
            Case::batch(Place::Resident, &op.title(), op.sequences * queries, Operation::Attend(op))
        };
        ops.into_iter().map(case).collect()
    }

    fn upload(self, format: Format) -> Case {
        let (name, operation) =
            (format!("upload {format}"), Operation::Upload(self.expert(format)[0]));
        Case { series: name.clone(), name, rows: 0, place: Place::Host, operation }
    }

    /// The operations on device arrays, at the sizes of a dense model with 32 heads.
    fn array_ops(self) -> Vec<Case> {
        const HEADS: usize = 32;
        const HEAD: usize = 128;
        let case = |title: &str, kind, rows: usize, heads, width| {
            let op = ArrayOp { kind, rows: rows.min(self.max_rows), heads, width };
            Case::batch(Place::Resident, title, op.rows, Operation::Array(op))
        };
        let mut cases = Vec::new();
        for (name, kind) in [
            ("scale", Kind::Scale),
            ("sigmoid", Kind::Sigmoid),
            ("l2norm_heads", Kind::L2Norm),
            ("rmsnorm_gated", Kind::GatedNorm(Gate::Silu)),
            ("rope_heads", Kind::RopeHeads(Pairing::Halves, HEAD)),
        ] {
            cases.push(case(name, kind, 8192, HEADS, HEAD));
        }
        for (rows, width, k) in [(65536, 256, 8), (256, 131072, 50), (1, 262144, 50)] {
            let width = width / self.divisor;
            cases.push(case(&format!("softmax D={width}"), Kind::Softmax, rows, 1, width));
            cases.push(case(&format!("topk D={width} k={k}"), Kind::TopK(k), rows, 1, width));
        }
        let op =
            ArrayOp { kind: Kind::Confidence, rows: 1, heads: self.max_rows.min(4096), width: 2 };
        cases.push(Case::batch(Place::Resident, "confidence K=2", op.heads, Operation::Array(op)));
        for (rows, tokens) in [(1, 4096), (1, 32768), (2048, 2048)] {
            let tokens = tokens / self.divisor;
            let kind = Kind::Gqa { kv_heads: 8, tokens };
            cases.push(case(&format!("causal T={tokens}"), kind, rows, HEADS, HEAD));
        }
        cases.push(case("mlp D=128", Kind::Mlp(&[(128, Activation::Tanh); 4]), 1000, 1, 128));
        cases.push(case("mlp D=256", Kind::Mlp(&[(256, Activation::Tanh); 4]), 65536, 1, 256));
        cases
    }

    fn overheads(self) -> [Case; SMALL_CALLS.len()] {
        SMALL_CALLS.map(|(title, call)| {
            let rows = if call == SmallCall::UploadBehindWork { 4096 } else { 1 };
            let specs = [self.spec(Q4, 2048, 512), self.spec(Q4, 512, 2048)];
            let (name, operation) = (format!("overhead {title}"), Operation::Overhead(call, specs));
            let rows = self.max_rows.min(rows);
            Case { series: name.clone(), name, rows, place: Place::Resident, operation }
        })
    }

    /// Cases with the same weights are neighbours, so that they share uploads.
    pub fn standard(self) -> Vec<Case> {
        use Place::{Host, Resident, ResidentCache};
        const UNEVEN: [usize; 8] = [4, 28, 16, 9, 23, 1, 31, 16];
        let mut cases = Vec::from([F32, Q8, Q2].map(|format| self.matmul(Host, format, 1)));
        cases.extend([1, 4, 512].map(|rows| self.matmul(Host, Q4, rows)));
        for columns in [Outliers::Shared, Outliers::Scattered] {
            cases.extend([1, 16, 64, 512].map(|rows| self.outliers(columns, rows)));
        }
        cases.push(self.matmul(Resident, Q4, 64));
        for format in [Q4, G64, E8, Mxfp4, Fp8] {
            cases.extend([1, 16, 512].map(|rows| self.matmul(Resident, format, rows)));
        }
        for format in [Q8, Q4, G64] {
            for columns in [None, Some(Outliers::Shared), Some(Outliers::Scattered)] {
                cases.extend([64, 512].map(|rows| self.up_outliers(format, columns, rows)));
            }
        }
        for format in Format::all(0).filter(|format| format.is_gguf()) {
            cases.extend([1, 16, 512].map(|rows| self.gguf(format, Projection::Up, rows)));
        }
        for format in [Format::Q4_0, Format::Q4K] {
            cases.extend([8, 32].map(|rows| self.gguf(format, Projection::Up, rows)));
            cases.extend([1, 8, 32, 512].map(|rows| self.gguf(format, Projection::Down, rows)));
        }
        cases.extend([E8, Mxfp4, Fp8, Q8, Q2, G64].map(|format| self.group(format, &[1], 8)));
        cases.extend([
            self.group(G64, &UNEVEN, 8),
            self.group(Q4, &[1], 8),
            self.group(Q4, &[1, 1, 2, 1, 1, 3], 4),
            self.group(Q4, &UNEVEN, 8),
            self.group(Q4, &[128], 32),
        ]);
        cases.extend([1, 512].map(|rows| self.expert_mlp(Q4, rows)));
        for place in [Host, Resident] {
            cases.extend([1, 128].map(|tokens| self.moe(place, Q4, tokens)));
        }
        cases.extend([1, 512].map(|tokens| self.routed(None, tokens)));
        cases.extend([1, 16, 512].map(|tokens| self.routed(Some(Format::Q4_0), tokens)));
        cases.extend([
            self.attention(Host, 64, 1, 4096),
            self.attention(Host, 64, 512, 2048),
            self.attention(ResidentCache, 64, 1, 4096),
            self.attention(ResidentCache, 64, 1, 32768),
        ]);
        for heads in [64, 16, 128] {
            cases.push(self.attention(Resident, heads, 1, 4096));
            cases.push(self.attention(Resident, heads, 512, 2048));
        }
        cases.extend(self.attend());
        cases.extend(self.array_ops());
        cases.push(self.upload(G64));
        cases.extend(self.overheads());
        cases
    }

    pub fn sweep(self) -> Vec<Case> {
        let sizes = || SWEEP_ROWS.into_iter().filter(move |&rows| rows <= self.max_rows);
        let gemms = |format| sizes().map(move |rows| self.matmul(Place::Resident, format, rows));
        let layers = sizes().map(|tokens| self.moe(Place::Resident, Q4, tokens));
        let gguf = sizes().map(|rows| self.gguf(Format::Q4K, Projection::Up, rows));
        gemms(Q4).chain(gemms(G64)).chain(gguf).chain(layers).collect()
    }
}

/// A matrix of Llama-3-8B's MLP.
#[derive(Clone, Copy, PartialEq)]
enum Projection {
    Up,
    Down,
}

/// Where a call's arrays are.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    /// Only attention's cache is on the device.
    ResidentCache,
    Resident,
}

/// The columns of a GEMM's four activation outliers: the same in every row, or each row's own.
#[derive(Clone, Copy, PartialEq)]
pub enum Outliers {
    Shared,
    Scattered,
}

impl Outliers {
    fn title(self) -> &'static str {
        if self == Self::Shared { "outliers" } else { "scattered outliers" }
    }

    pub fn added_to(self, x: &[f32], cols: usize) -> Vec<f32> {
        let mut x = x.to_vec();
        for (row, values) in (0..).zip(x.chunks_mut(cols)) {
            let mut random = fastrand::Rng::with_seed(if self == Self::Shared { 0 } else { row });
            (0..4).for_each(|_| values[random.usize(..cols)] = 1e4);
        }
        x
    }
}

/// An expert's specs are that of its gate and up matrices, then that of its down matrix.
pub enum Operation {
    Matmul(Spec, Option<Outliers>),
    /// With the row count of each expert.
    Experts([Spec; 2], Vec<i32>),
    Moe {
        specs: [Spec; 2],
        experts: usize,
        picks: Picks,
    },
    /// A router with its norm, and then any experts.
    Routed {
        width: usize,
        specs: Option<[Spec; 2]>,
    },
    Attention {
        kv_b: Spec,
        shape: MlaShape,
        tokens: usize,
    },
    Attend(AttendOp),
    Array(ArrayOp),
    Upload(Spec),
    /// With the specs of [`TOP_K`] experts.
    Overhead(SmallCall, [Spec; 2]),
}

pub struct Case {
    pub name: String,
    /// The name without the batch size.
    pub series: String,
    pub rows: usize,
    pub place: Place,
    pub operation: Operation,
}

impl Case {
    fn batch(place: Place, title: &str, rows: usize, operation: Operation) -> Self {
        let series = match place {
            Place::Host => title.to_owned(),
            Place::ResidentCache => format!("kvdev {title}"),
            Place::Resident => format!("resident {title}"),
        };
        Self { name: format!("{series} S={rows}"), series, rows, place, operation }
    }
}
