//! Error feedback: each weight is rounded so as to make up for the errors before it in its line.
//!
//! What matters of a layer's weights `w` is its output. With the codes' errors `d = w − q`, and the mean
//! products `H = E[x xᵀ]` of the inputs, the output's squared error is `d H dᵀ`. Write `H = M D Mᵀ`, with `M`
//! upper triangular with ones on its diagonal. Then that error is
//!
//! ```text
//! Σ D[i] (target[i] − q[i])²,   where target[i] = w[i] + Σ d[j] M[j, i] over j < i.
//! ```
//!
//! So the weights are taken in turn, and each *target* is rounded in place of its weight. This is LDLQ (Chee et
//! al., 2023), which is equivalent to GPTQ (Frantar et al., 2023).
//!
//! `covariance` gathers `H`, and `factor` factors it. `scalar` rounds single values, and `trellis` the rotated
//! format's blocks. To fit a budget, `H` is kept only within *windows* of neighbouring inputs.

mod covariance;
mod factor;
mod scalar;
mod trellis;

pub use covariance::Covariance;
pub use factor::Feedback;
pub use scalar::round_lines;
pub use trellis::code_lines;
