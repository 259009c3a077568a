//! The order in which an einsum's operands are contracted.
//!
//! For `ij,jk,k->i` with all extents 1000, `(A·B)·v` takes 2·10⁹ flops and `A·(B·v)` takes 4·10⁶.
//! The method depends on the number of operands:
//!
//! | Operands | Method |
//! |---|---|
//! | up to 10 | `exhaustive`, which finds the best order |
//! | up to 16 | `greedy` and `anneal`; then `exhaustive`, if the job proves to be worth it |
//! | up to 2048 | `greedy` or `elimination`, improved by `anneal` |
//! | more | `greedy` until 2048 tensors are left |
//!
//! Up to 10 operands, orders are sorted by flops, and an order's *rank* is its place: 0 for the best. The
//! planner also asks for the next few ranks, and compares their plans by predicted time.
//!
//! More operands have too many orders for that, so the search itself predicts time. See [`step_cost`].
//! Two gates that act on a large state are thus first multiplied with each other, if that saves more traffic than it
//! adds arithmetic.
//!
//! If the budget makes the plan of such an order repeat work or spill, the planner also asks for one that is found
//! together with its slices.
//!
//! Search is counted in *ticks* of a few nanoseconds, and not timed, so that orders repeat.

mod anneal;
mod elimination;
mod exhaustive;
mod greedy;
mod positions;

use std::collections::HashMap;

use einstream_tensor::Dims;

use exhaustive::Measure;
pub use positions::{path_from_positions, positions_of_path};

use crate::interrupt::Interrupt;
use crate::subscripts::Subscripts;
use crate::term::Label;

/// Up to this many operands, the exhaustive search is cheap enough for any job.
const ALWAYS_EXHAUSTIVE: usize = 10;

/// It is never used for more than this many: its time triples with each operand.
const MAX_EXHAUSTIVE: usize = 16;

/// Annealing takes memory for each pair of an operand and a label, so it gets no more.
const MAX_ANNEALED: usize = 2048;

/// Part of an [`OrderCache`]'s keys, which changes whenever the search does.
const SEARCH_VERSION: u32 = 3;

/// A job gets a tick of search for this many of its flops, which is about a quarter of its time.
const FLOPS_PER_TICK: f64 = 1000.0;
/// Any job gets this many, which is under 10 ms.
const MIN_TICKS: f64 = 3e6;
/// No job gets more than this, which is a few seconds.
const MAX_TICKS: f64 = 2.4e9;

/// The exhaustive search of n operands takes this many ticks times 3ⁿ.
const TICKS_PER_SPLIT: f64 = 5.0;

/// Where the exhaustive search may follow, annealing gets at most this share of what that would take.
const ANNEALING_SHARE: f64 = 0.25;

/// Pairs to contract. The operands are numbered from 0, and each result gets the next number. So
/// `A·(B·v)` is `[(1, 2), (0, 3)]`.
pub type Path = Vec<(usize, usize)>;

/// Some labels, each with a tile that is shorter than it.
pub type Slices = Vec<(Label, usize)>;

/// Gives the order of the network that `key` describes, from an earlier search or by calling
/// `search`. A search that is interrupted gives none.
pub type OrderCache = fn(key: &str, search: &dyn Fn() -> Option<Path>) -> Option<Path>;

/// The [`OrderCache`] that always searches.
pub fn no_cache(_key: &str, search: &dyn Fn() -> Option<Path>) -> Option<Path> {
    search()
}

/// An einsum in which every label is on at least two operands, or in the output.
pub struct Network<'a> {
    /// By operand: its distinct labels, from slowest to fastest in memory.
    pub inputs: Vec<Dims<Label>>,
    /// The result's labels.
    pub output: &'a [Label],
    /// By label: its extent.
    pub extents: &'a [usize],
}

/// What identifies a network: for each operand and then the output, its labels with their extents.
/// Its `Debug` text is in the key of an [`OrderCache`], which may outlive the process.
type NetworkKey = Vec<Dims<(Label, usize)>>;

impl Network<'_> {
    fn key(&self) -> NetworkKey {
        let with_extents = |labels: &[Label]| -> Dims<(Label, usize)> {
            labels.iter().map(|&label| (label, self.extents[label])).collect()
        };
        let inputs = self.inputs.iter().map(|labels| with_extents(labels));
        inputs.chain([with_extents(self.output)]).collect()
    }

    /// The labels that are in use, sorted. `extents` may cover others too.
    fn labels(&self) -> Vec<Label> {
        let mut labels: Vec<Label> = self.inputs.iter().flatten().copied().collect();
        labels.sort_unstable();
        labels.dedup();
        labels
    }
}

/// Finds the orders for one request.
pub struct Orders {
    /// The rank that is asked for.
    rank: usize,
    /// Whether some einsum has had an order of that rank since it was asked for.
    has_found_rank: bool,
    /// The orders of large networks. They are costly, and a graph may be lowered several times.
    found: HashMap<NetworkKey, Path>,
    /// The most elements that a result within a large network should have, once that is asked for.
    max_len: Option<usize>,
    cache: OrderCache,
    interrupt: Interrupt,
}

impl Orders {
    pub fn new(cache: OrderCache, interrupt: Interrupt) -> Self {
        Self {
            rank: 0,
            has_found_rank: false,
            found: HashMap::new(),
            max_len: None,
            cache,
            interrupt,
        }
    }

    /// From now on, every einsum that has an order of this rank gets it. The others get their best.
    pub fn ask_for_rank(&mut self, rank: usize) {
        self.rank = rank;
        self.has_found_rank = false;
    }

    /// Whether any einsum got an order of the rank that was last asked for.
    pub fn has_found_rank(&self) -> bool {
        self.has_found_rank
    }

    /// From now on, a large network gets an order for slices of at most `max_len` elements. Returns whether there has
    /// been one.
    pub fn ask_for_slices(&mut self, max_len: usize) -> bool {
        self.max_len = Some(max_len.max(1));
        !self.found.is_empty()
    }

    /// The order for `network`: of the rank asked for if there is one, and else the best. If it was found for
    /// slices, they come with it.
    pub fn find(&mut self, network: &Network<'_>) -> (Path, Slices) {
        let path = match network.inputs.len() {
            0 | 1 => Path::new(),
            2 => vec![(0, 1)],
            3..=ALWAYS_EXHAUSTIVE => {
                let order = exhaustive::order(network, self.rank, Measure::Flops);
                self.has_found_rank |= order.rank == self.rank;
                order.path
            }
            _ => {
                let whole = self.find_large(network);
                return self.find_sliced(network, &whole).unwrap_or((whole, Slices::new()));
            }
        };
        (path, Slices::new())
    }

    fn find_sliced(&self, network: &Network<'_>, whole: &Path) -> Option<(Path, Slices)> {
        let max_len = self.max_len.filter(|_| network.inputs.len() <= MAX_ANNEALED)?;
        let key = format!("{SEARCH_VERSION} {max_len} {:?}", network.key());
        // The cache keeps one list of pairs, in which the slices follow the path.
        let mut path = (self.cache)(&key, &|| {
            let (path, slices) = anneal::improve_in_slices(
                network,
                whole.clone(),
                max_len as f64,
                allowed_ticks,
                &self.interrupt,
            )?;
            Some([path, slices].concat())
        })?;
        let slices = path.split_off(whole.len());
        Some((path, slices))
    }

    fn find_large(&mut self, network: &Network<'_>) -> Path {
        let ask_cache = |key: &NetworkKey| {
            let path = (self.cache)(&format!("{SEARCH_VERSION} {key:?}"), &|| {
                search(network, &self.interrupt)
            });
            // After an interrupt the plan is thrown away, but lowering needs an order to get to its end.
            path.unwrap_or_else(|| greedy::order(network))
        };
        self.found.entry(network.key()).or_insert_with_key(ask_cache).clone()
    }
}

/// The time of one step, in multiply-adds: its own `points`, and some for each element of its two factors and of
/// its result. A core does 8 to 16 multiply-adds a cycle in `f64`.
fn step_cost(points: f64, factor_lens: [f64; 2], result_len: f64) -> f64 {
    /// A small factor is applied to a large tensor where that lies, and several in a row while it is in the cache.
    const THIN_COST: f64 = 10.0;
    /// Two large factors come from memory, and one of the three arrays is seldom in an order that suits the step.
    const WIDE_COST: f64 = 60.0;
    /// If they are multiplied element by element, all three can have one order.
    const ELEMENT_WISE_COST: f64 = 25.0;
    /// From this many elements on, a factor is large.
    const LARGE_LEN: f64 = 32768.0;
    let [left, right] = factor_lens;
    let width = (left.min(right) / LARGE_LEN).min(1.0);
    let sums_nothing = points < 1.5 * result_len;
    let wide_cost = if sums_nothing { ELEMENT_WISE_COST } else { WIDE_COST };
    points + (THIN_COST + (wide_cost - THIN_COST) * width) * (left + right + result_len)
}

/// The best order for an einsum on its own, or `None` if the search is interrupted.
pub fn best_path(
    subscripts: &Subscripts,
    cache: OrderCache,
    interrupt: &Interrupt,
) -> Option<Path> {
    let Subscripts { inputs, output, extents, .. } = subscripts;
    let mut inputs = inputs.clone();
    let mut holders = vec![0; extents.len()];
    for labels in &mut inputs {
        let all = std::mem::take(labels);
        for label in all.into_iter().filter(|&label| extents[label] > 1) {
            if !labels.contains(&label) {
                labels.push(label);
                holders[label] += 1;
            }
        }
    }
    let output: Dims<Label> = output.iter().copied().filter(|&label| extents[label] > 1).collect();
    for labels in &mut inputs {
        labels.retain(|label| holders[*label] > 1 || output.contains(label));
    }
    let (path, _) =
        Orders::new(cache, interrupt.clone()).find(&Network { inputs, output: &output, extents });
    (!interrupt.is_raised()).then_some(path)
}

/// The flops of the best order of a small network.
pub fn least_flops(network: &Network<'_>) -> f64 {
    if network.inputs.len() < 2 { 0.0 } else { exhaustive::order(network, 0, Measure::Flops).flops }
}

/// The best order found for a large network, or `None` if the search is interrupted.
fn search(network: &Network<'_>, interrupt: &Interrupt) -> Option<Path> {
    let operands = network.inputs.len();
    if operands > MAX_ANNEALED {
        let (mut path, left) = greedy::first_steps(network, operands - MAX_ANNEALED);
        let (mut numbers, inputs): (Vec<usize>, Vec<Dims<Label>>) = left.into_iter().unzip();
        for (a, b) in search(&Network { inputs, ..*network }, interrupt)? {
            numbers.push(operands + path.len());
            path.push((numbers[a], numbers[b]));
        }
        return Some(path);
    }
    // Circuits and chains are written down in an order that makes sense, which a greedy search does not see.
    let as_written =
        (1..operands).map(|next| (if next == 1 { 0 } else { operands + next - 2 }, next));
    let mut starts = vec![greedy::order(network), as_written.collect()];
    starts.extend(elimination::order(network));
    let exhaustive_ticks = if operands <= MAX_EXHAUSTIVE {
        TICKS_PER_SPLIT * 3f64.powi(operands as i32)
    } else {
        f64::INFINITY
    };
    // A greedy order can overstate a job's flops, and so its worth, many times. Annealing comes first
    // to give a fair figure.
    let annealing_ticks = |flops| allowed_ticks(flops).min(exhaustive_ticks * ANNEALING_SHARE);
    let annealed = anneal::improve(network, &starts, annealing_ticks, interrupt)?;
    if exhaustive_ticks <= allowed_ticks(annealed.flops) {
        return Some(exhaustive::order(network, 0, Measure::Time).path);
    }
    Some(annealed.path)
}

/// The search that a job of so many flops is worth.
fn allowed_ticks(flops: f64) -> f64 {
    (flops / FLOPS_PER_TICK).clamp(MIN_TICKS, MAX_TICKS)
}
