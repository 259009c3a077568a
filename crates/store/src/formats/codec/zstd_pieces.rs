//! Decoding a zstd chunk whose stored bytes arrive a piece at a time.
//!
//! A thread then needs no room for the whole stored chunk, so more threads fit a budget. The decoder looks
//! back into the output itself, and so keeps no window of its own either.

use zstd::zstd_safe::{DCtx, DParameter, ErrorCode, InBuffer, OutBuffer, get_error_name};

/// A piece of this size stays in the second-level cache until it is decoded.
pub const PIECE_BYTES: usize = 256 << 10;

/// The largest window that the format allows. It costs no memory here.
const MAX_WINDOW_LOG: u32 = if usize::BITS == 32 { 30 } else { 31 };

/// Decodes one chunk, which may have several frames. An error is a reason, for a message.
pub struct PieceDecoder<'a> {
    context: DCtx<'static>,
    output: OutBuffer<'a, [u8]>,
    is_within_frame: bool,
}

fn reason(code: ErrorCode) -> String {
    get_error_name(code).into()
}

impl<'a> PieceDecoder<'a> {
    /// A decoder that writes to the start of `room`.
    pub fn new(room: &'a mut [u8]) -> Result<Self, String> {
        let mut context = DCtx::create();
        context.set_parameter(DParameter::StableOutBuffer(true)).map_err(reason)?;
        context.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG)).map_err(reason)?;
        Ok(Self { context, output: OutBuffer::around(room), is_within_frame: false })
    }

    /// Decodes the next of the stored bytes.
    pub fn push(&mut self, piece: &[u8]) -> Result<(), String> {
        let mut input = InBuffer::around(piece);
        while input.pos() < piece.len() {
            let bytes_wanted =
                self.context.decompress_stream(&mut self.output, &mut input).map_err(reason)?;
            self.is_within_frame = bytes_wanted > 0;
        }
        Ok(())
    }

    /// The length that it has decoded.
    pub fn finish(self) -> Result<usize, String> {
        if self.is_within_frame { Err("it is cut short".into()) } else { Ok(self.output.pos()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::codec::Codec;

    fn decode(stored: &[u8], piece_len: usize, room: &mut [u8]) -> Result<usize, String> {
        let mut decoder = PieceDecoder::new(room)?;
        stored.chunks(piece_len).try_for_each(|piece| decoder.push(piece))?;
        decoder.finish()
    }

    /// Several blocks of bytes that compress to about half.
    fn chunk() -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(0);
        (0..400_000).map(|_| rng.u8(..16)).collect()
    }

    #[test]
    fn any_pieces_of_any_frames_give_the_chunk() {
        let chunk = chunk();
        let (front, back) = chunk.split_at(150_001);
        let one_frame = Codec::Zstd.encode(&chunk).unwrap();
        let two_frames = [front, back].map(|part| Codec::Zstd.encode(part).unwrap()).concat();
        // A stream does not state its length, and its window may be far larger than it.
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(28).unwrap();
        std::io::Write::write_all(&mut encoder, &chunk).unwrap();
        for stored in [one_frame, two_frames, encoder.finish().unwrap()] {
            for piece_len in [1, 7, 4096, 131_075, stored.len() - 1, stored.len()] {
                let mut room = vec![0; chunk.len()];
                assert_eq!(decode(&stored, piece_len, &mut room), Ok(chunk.len()));
                assert!(room == chunk, "in pieces of {piece_len}");
            }
        }
    }

    #[test]
    fn a_chunk_that_is_cut_changed_padded_or_too_long_is_refused() {
        let chunk = chunk();
        let stored = Codec::Zstd.encode(&chunk).unwrap();
        let room = &mut vec![0; chunk.len()];
        for missing in [1, 4, 5, 100_000] {
            assert!(decode(&stored[..stored.len() - missing], 4096, room).is_err());
        }
        let mut changed = stored.clone();
        changed[stored.len() / 2] ^= 1;
        assert!(decode(&changed, 4096, room).is_err());
        for padding in [&[0][..], &[0; 100], &stored] {
            assert!(decode(&[&stored, padding].concat(), 4096, room).is_err());
        }
        assert!(decode(&stored, 4096, &mut room[1..]).is_err());
    }
}
