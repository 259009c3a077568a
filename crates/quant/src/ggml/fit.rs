//! Finds the grid of one group: several are tried, each with the best scale for the codes that it gives.

use super::NON_LINEAR;

/// Sums are kept in this many lanes on every processor, so that all make the same codes.
const LANES: usize = 8;

/// Adding this to a small `f32`, and taking it away, rounds that to an integer.
const ROUNDER: f32 = 12_582_912.0;

/// The levels that codes stand for.
pub trait Levels: Copy {
    /// The level that is nearest to `value`.
    fn nearest(self, value: f32) -> f32;

    /// The code of one of the levels.
    fn code(self, level: f32) -> u8;

    /// The levels, or places between them, that the value of the greatest size is tried at.
    fn extremes(self) -> impl Iterator<Item = f32>;
}

/// The integers in a range, whose codes count from the least.
#[derive(Clone, Copy)]
pub struct Integers {
    pub min: f32,
    pub max: f32,
}

impl Levels for Integers {
    #[inline(always)]
    fn nearest(self, value: f32) -> f32 {
        let value = if value > self.min { value } else { self.min };
        ROUNDER + (if value < self.max { value } else { self.max }) - ROUNDER
    }

    #[inline(always)]
    fn code(self, level: f32) -> u8 {
        (ROUNDER + level - self.min).to_bits() as u8
    }

    /// Around the least level, which has no positive twin. With more levels, the best may lie further in.
    #[inline(always)]
    fn extremes(self) -> impl Iterator<Item = f32> {
        (-10..10 - self.min as i32 / 2).map(move |tenths| self.min + tenths as f32 / 10.0)
    }
}

/// The levels of IQ4_NL and IQ4_XS.
#[derive(Clone, Copy)]
pub struct NonLinear;

impl Levels for NonLinear {
    #[inline(always)]
    fn nearest(self, value: f32) -> f32 {
        let mut level = f32::from(NON_LINEAR[0]);
        for pair in NON_LINEAR.windows(2) {
            let middle = (f32::from(pair[0]) + f32::from(pair[1])) / 2.0;
            level = if value > middle { f32::from(pair[1]) } else { level };
        }
        level
    }

    #[inline(always)]
    fn code(self, level: f32) -> u8 {
        NON_LINEAR.iter().map(|&lower| u8::from(level > f32::from(lower))).sum()
    }

    /// Around both ends, which differ.
    #[inline(always)]
    fn extremes(self) -> impl Iterator<Item = f32> {
        let around = |end: i8| (-4..=4).map(move |step| f32::from(end) + 2.0 * step as f32);
        around(NON_LINEAR[0]).chain(around(NON_LINEAR[15]))
    }
}

/// A level stands for `scale * level + offset`.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub scale: f32,
    pub offset: f32,
}

impl Grid {
    pub fn of_scale(scale: f32) -> Self {
        Self { scale, offset: 0.0 }
    }

    #[inline(always)]
    fn gain(self) -> f32 {
        if self.scale == 0.0 { 0.0 } else { 1.0 / self.scale }
    }
}

/// Weighted sums over values x that a grid rounds to levels q, with errors e.
#[derive(Clone, Copy)]
struct Moments {
    /// Of e².
    error: f32,
    /// Of e·q.
    along: f32,
    /// Of q².
    squares: f32,
    /// Of e.
    errors: f32,
    /// Of q.
    levels: f32,
}

/// The values that share a grid, and how much the error of each counts.
#[derive(Clone, Copy)]
pub struct Group<'a, L, const N: usize> {
    pub levels: L,
    pub values: &'a [f32; N],
    pub weights: &'a [f32; N],
}

impl<L: Levels, const N: usize> Group<'_, L, N> {
    #[inline(always)]
    fn moments(self, grid: Grid) -> Moments {
        let gain = grid.gain();
        let mut sums = [[0.0; LANES]; 5];
        for (values, weights) in
            self.values.as_chunks::<LANES>().0.iter().zip(self.weights.as_chunks::<LANES>().0)
        {
            for lane in 0..LANES {
                let value = values[lane] - grid.offset;
                let level = self.levels.nearest(value * gain);
                let error = value - level * grid.scale;
                sums[0][lane] += weights[lane] * error * error;
                sums[1][lane] += weights[lane] * error * level;
                sums[2][lane] += weights[lane] * level * level;
                sums[3][lane] += weights[lane] * error;
                sums[4][lane] += weights[lane] * level;
            }
        }
        // Seen through, the totals below would lead the compiler to vectorise across the five sums.
        let [error, along, squares, errors, levels] = std::hint::black_box(sums);
        let total =
            |[a, b, c, d, e, f, g, h]: [f32; LANES]| ((a + e) + (c + g)) + ((b + f) + (d + h));
        Moments {
            error: total(error),
            along: total(along),
            squares: total(squares),
            errors: total(errors),
            levels: total(levels),
        }
    }

    /// The weighted squared error on `grid`.
    #[inline(always)]
    pub fn error(self, grid: Grid) -> f32 {
        self.moments(grid).error
    }

    /// The codes on `grid`.
    #[inline(always)]
    pub fn codes(self, grid: Grid) -> [u8; N] {
        let gain = grid.gain();
        let mut codes = [0; N];
        for (code, value) in codes.iter_mut().zip(self.values) {
            *code = self.levels.code(self.levels.nearest((value - grid.offset) * gain));
        }
        codes
    }

    /// The first value of the greatest size.
    #[inline(always)]
    pub fn extreme(self) -> f32 {
        self.values
            .iter()
            .fold(0.0, |most: f32, &value| if value.abs() > most.abs() { value } else { most })
    }

    /// The least and the greatest value.
    #[inline(always)]
    pub fn range(self) -> [f32; 2] {
        let extend = |[low, high]: [f32; 2], &value: &f32| [low.min(value), high.max(value)];
        self.values.iter().fold([f32::INFINITY, f32::NEG_INFINITY], extend)
    }

    /// The best scale, with no offset.
    #[inline(always)]
    pub fn best_scale(self) -> f32 {
        let extreme = self.extreme();
        let mut least = f32::INFINITY;
        let mut best = 0.0;
        for level in self.levels.extremes() {
            let scale = extreme / level;
            let found = self.moments(Grid::of_scale(scale));
            let shift = found.along / found.squares;
            if found.error - shift * found.along < least {
                least = found.error - shift * found.along;
                best = scale + shift;
            }
        }
        best
    }
}

impl<const N: usize> Group<'_, Integers, N> {
    /// The best grid for levels that begin at zero. Its offset is not positive, as the K types need.
    #[inline(always)]
    pub fn best_grid(self) -> Grid {
        /// Tries of the best grid so far, whose own rounding may give better codes still.
        const REFINEMENTS: i32 = 2;
        const LAST_TENTH: i32 = 12;
        let [low, high] = self.range();
        let low = low.min(0.0);
        let weight: f32 = self.weights.iter().sum();
        let mut least = f32::INFINITY;
        let mut best = Grid { scale: (high - low) / self.levels.max, offset: low };
        for tenths in -LAST_TENTH..=LAST_TENTH + REFINEMENTS {
            // One grid begins at the least value, and one ends at the greatest.
            let scale = (high - low) / (self.levels.max + tenths as f32 / 10.0);
            let offset = if tenths % 2 == 0 { low } else { high - scale * self.levels.max };
            let grid = if tenths > LAST_TENTH { best } else { Grid { scale, offset } };
            let found = self.moments(grid);
            let determinant = found.squares * weight - found.levels * found.levels;
            let lift = (found.squares * found.errors - found.levels * found.along) / determinant;
            let lift = if determinant > 1e-4 * found.squares * weight { lift } else { 0.0 };
            let lift = lift.min(-grid.offset);
            let shift = (found.along - lift * found.levels) / found.squares;
            let error = found.error - shift * shift * found.squares
                + lift * (lift * weight - 2.0 * found.errors);
            if error < least && grid.scale + shift > 0.0 {
                least = error;
                best = Grid { scale: grid.scale + shift, offset: grid.offset + lift };
            }
        }
        best
    }
}
