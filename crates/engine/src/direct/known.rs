//! The expressions that each thread has seen, so that it parses each once and finds each order once.

use std::cell::RefCell;
use std::sync::Arc;

use einstream_plan::{Expression, Interrupt, Subscripts, best_path, path_from_positions};
use einstream_tensor::{Dims, Order, View};
use rustc_hash::FxHashMap;

use super::{Chain, PairLabels};
use crate::cache;

/// When so many pairs are known, alone or in chains, all are forgotten. Each takes under a kilobyte.
const MAX_PAIRS: usize = 8192;

#[derive(Default)]
struct Known {
    /// By expression: its labels for each pair of ranks, which differ only if it has an ellipsis.
    pairs: FxHashMap<String, Vec<Arc<PairLabels>>>,
    /// By expression, and then by the type, the order, the shapes and any given path, all as numbers.
    chains: FxHashMap<(String, Vec<usize>), Option<Arc<Chain>>>,
    pair_count: usize,
}

impl Known {
    fn make_room(&mut self, pairs: usize) {
        if self.pair_count + pairs > MAX_PAIRS {
            *self = Self::default();
        }
        self.pair_count += pairs;
    }
}

thread_local! {
    static KNOWN: RefCell<Known> = RefCell::default();
}

fn bind(expression: &str, shapes: &[&[usize]]) -> Option<Subscripts> {
    Subscripts::bind(&Expression::parse(expression).ok()?, shapes, &|_| String::new()).ok()
}

/// The labels that `expression` gives two operands of these shapes, if it is right.
pub fn pair_labels(expression: &str, shapes: [&[usize]; 2]) -> Option<Arc<PairLabels>> {
    KNOWN.with_borrow_mut(|known| {
        let has_ranks = |labels: &&Arc<PairLabels>| {
            labels.inputs.iter().zip(shapes).all(|(labels, shape)| labels.len() == shape.len())
        };
        if let Some(labels) = known.pairs.get(expression).and_then(|all| all.iter().find(has_ranks))
        {
            return Some(Arc::clone(labels));
        }
        let Subscripts { inputs, output, .. } = bind(expression, &shapes)?;
        let labels = Arc::new(PairLabels { inputs: inputs.try_into().ok()?, output });
        known.make_room(1);
        known.pairs.entry(expression.into()).or_default().push(Arc::clone(&labels));
        Some(labels)
    })
}

/// The chain of `expression` on `operands`, by the `given` path or else the best; if they can have one.
pub fn chain_for(
    expression: &str,
    operands: &[View<'_>],
    given: Option<&[Vec<usize>]>,
    order: Order,
    interrupt: &Interrupt,
) -> Option<Arc<Chain>> {
    let dtype = operands.first()?.layout.dtype;
    let shapes: Dims<&[usize]> = operands.iter().map(|view| &view.layout.shape[..]).collect();
    let mut numbers =
        vec![dtype as usize, order as usize, operands.len(), usize::from(given.is_some())];
    for list in shapes.iter().copied().chain(given.into_iter().flatten().map(Vec::as_slice)) {
        numbers.push(list.len());
        numbers.extend_from_slice(list);
    }
    let key = (expression.to_owned(), numbers);
    if let Some(chain) = KNOWN.with_borrow(|known| known.chains.get(&key).cloned()) {
        return chain;
    }

    let subscripts = bind(expression, &shapes)?;
    let path = match given {
        Some(steps) => path_from_positions(steps, operands.len()).ok()?,
        None => best_path(&subscripts, cache::order, interrupt)?,
    };
    let chain = Chain::new(&subscripts, &shapes, &path, dtype, order).map(Arc::new);
    KNOWN.with_borrow_mut(|known| {
        known.make_room(operands.len());
        known.chains.insert(key, chain.clone());
    });
    chain
}
