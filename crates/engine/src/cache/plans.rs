//! Plans that this process has made, so that a repeated call pays for no planning.

use std::sync::{Arc, Mutex};

use einstream_plan::{Interrupt, Path, Plan, Request};
use einstream_tensor::Result;
use rustc_hash::FxHashMap;

/// The most terms in all the plans of one generation.
const GENERATION_TERMS: usize = 4096;

/// Two generations: a plan that is not used for the whole of one is forgotten.
#[derive(Default)]
struct Cache {
    young: FxHashMap<Request, Arc<Plan>>,
    old: FxHashMap<Request, Arc<Plan>>,
    young_terms: usize,
}

/// Only ever tried, never waited for: a fork may have copied it locked.
static CACHE: Mutex<Option<Cache>> = Mutex::new(None);

fn with_cache<T>(action: impl FnOnce(&mut Cache) -> Option<T>) -> Option<T> {
    action(CACHE.try_lock().ok()?.get_or_insert_default())
}

/// An order from the cache folder; or from a search, which is stored there if it was long.
pub fn order(key: &str, search: &dyn Fn() -> Option<Path>) -> Option<Path> {
    super::disk::get("order", key).or_else(|| {
        let start = std::time::Instant::now();
        let path = search()?;
        if start.elapsed().as_millis() >= 50 {
            _ = super::disk::put("order", key, &path);
        }
        Some(path)
    })
}

/// The plan for `request`.
pub fn plan(request: &Request, interrupt: &Interrupt) -> Result<Arc<Plan>> {
    if let Some(plan) = with_cache(|cache| cache.young.get(request).cloned()) {
        return Ok(plan);
    }
    let plan = match with_cache(|cache| cache.old.remove(request)) {
        Some(plan) => plan,
        None => Arc::new(einstream_plan::plan_with(request, order, interrupt)?),
    };
    let terms = 1 + plan.stages.iter().map(|stage| stage.terms.len()).sum::<usize>();
    // A long graph counts against its own job's budget, but would not against the next one's.
    if terms.max(request.graph.nodes().len()) > GENERATION_TERMS {
        return Ok(plan);
    }
    with_cache(|cache| {
        if cache.young_terms >= GENERATION_TERMS {
            (cache.old, cache.young_terms) = (std::mem::take(&mut cache.young), 0);
        }
        cache.young_terms += terms;
        cache.young.insert(request.clone(), Arc::clone(&plan))
    });
    Ok(plan)
}
