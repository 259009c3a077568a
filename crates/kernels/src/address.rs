//! Raw addresses, for memory that is reached by strides or that several threads write parts of.

/// Bytes in a cache line.
pub const CACHE_LINE: usize = 64;

/// An address in an operand or in the workspace.
///
/// Like a raw pointer, it may be computed freely and may point anywhere. It gives no access by
/// itself: every function that reads or writes through one is an `unsafe fn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub *mut u8);

// SAFETY: an address gives no access by itself. Each use states why it does not race.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

impl Default for Address {
    fn default() -> Self {
        Self::NULL
    }
}

impl Address {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// The start of `elements`, for reading only.
    #[inline(always)]
    pub fn of<T>(elements: &[T]) -> Self {
        Self(elements.as_ptr().cast_mut().cast())
    }

    /// The start of `elements`, for reading and writing until they are next used in another way.
    #[inline(always)]
    pub fn of_mut<T>(elements: &mut [T]) -> Self {
        Self(elements.as_mut_ptr().cast())
    }

    #[inline(always)]
    pub fn offset(self, bytes: isize) -> Self {
        Self(self.0.wrapping_offset(bytes))
    }

    #[inline(always)]
    pub fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

/// `bytes`, rounded up to an odd number of cache lines. Rows that lie so far apart fall into
/// different sets of a cache, where a power of two would put them all into a few.
pub fn odd_lines(bytes: usize) -> usize {
    bytes.next_multiple_of(CACHE_LINE) | CACHE_LINE
}

/// Reads `N` lanes from `lane` on.
///
/// # Safety
/// They must be readable.
#[inline(always)]
pub unsafe fn read<T, const N: usize>(row: Address, lane: usize) -> [T; N] {
    // SAFETY: passed on to the caller.
    unsafe { row.add(lane * size_of::<T>()).0.cast::<[T; N]>().read_unaligned() }
}

/// Writes `N` lanes from `lane` on.
///
/// # Safety
/// They must be writable by this thread alone.
#[inline(always)]
pub unsafe fn write<T, const N: usize>(row: Address, lane: usize, values: [T; N]) {
    // SAFETY: passed on to the caller.
    unsafe { row.add(lane * size_of::<T>()).0.cast::<[T; N]>().write_unaligned(values) }
}
