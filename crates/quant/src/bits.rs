//! Codes of 1 to 16 bits, packed with no gaps. The low bits of a byte come first.

/// Packs `codes`, of which only the low `bits` count, from the start of `bytes`.
#[inline(always)]
pub fn pack(codes: &[u16], bits: usize, bytes: &mut [u8]) {
    match bits {
        8 => bytes.iter_mut().zip(codes).for_each(|(byte, &code)| *byte = code as u8),
        4 => {
            let (pairs, rest) = codes.as_chunks::<2>();
            for (byte, pair) in bytes.iter_mut().zip(pairs) {
                *byte = (pair[0] & 15 | pair[1] << 4) as u8;
            }
            rest.iter().for_each(|&last| bytes[pairs.len()] = last as u8 & 15);
        }
        16 => bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(codes)
            .for_each(|(to, code)| *to = code.to_le_bytes()),
        _ => {
            // Eight codes fill whole bytes.
            for (codes, to) in codes.chunks(8).zip(bytes.chunks_mut(bits)) {
                let joined = codes
                    .iter()
                    .rev()
                    .fold(0u128, |all, &code| all << bits | u128::from(code) & ((1 << bits) - 1));
                let len = (codes.len() * bits).div_ceil(8);
                to[..len].copy_from_slice(&joined.to_le_bytes()[..len]);
            }
        }
    }
}

/// Unpacks the codes that begin `skip` bits into `bytes`.
#[inline(always)]
pub fn unpack(bytes: &[u8], skip: usize, bits: usize, codes: &mut [u16]) {
    match (bits, skip) {
        (8, _) => codes.iter_mut().zip(bytes).for_each(|(code, &byte)| *code = byte.into()),
        (16, _) => codes
            .iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(code, &pair)| *code = u16::from_le_bytes(pair)),
        (4, 0) => {
            let (pairs, rest) = codes.as_chunks_mut::<2>();
            rest.iter_mut().for_each(|last| *last = u16::from(bytes[pairs.len()] & 15));
            for (pair, &byte) in pairs.iter_mut().zip(bytes) {
                let both = u32::from(byte);
                let both = (both | both << 12) & 0x000f_000f;
                *pair = [both as u16, (both >> 16) as u16];
            }
        }
        _ => {
            for (code, at) in codes.iter_mut().zip((skip..).step_by(bits)) {
                let rest = &bytes[at / 8..];
                let window = rest.first_chunk().map_or_else(
                    || einstream_tensor::little_endian(rest) as u32,
                    |&four| u32::from_le_bytes(four),
                );
                *code = (window >> (at % 8) & ((1 << bits) - 1)) as u16;
            }
        }
    }
}

/// Fills `into` with the `levels` that the codes of 4 bits in `bytes` pick.
#[inline(always)]
pub fn look_up_nibbles(bytes: &[u8], levels: &[u8; 16], into: &mut [u8]) {
    for (pair, &byte) in into.chunks_mut(2).zip(bytes) {
        for (to, code) in pair.iter_mut().zip([byte & 15, byte >> 4]) {
            *to = levels[usize::from(code)];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_run_of_any_width_comes_back() {
        for bits in 1..=16 {
            let codes: Vec<u16> =
                (0..21u32).map(|i| ((i * 40_503) >> 3 & ((1 << bits) - 1)) as u16).collect();
            let mut bytes = vec![0xff; (codes.len() * bits).div_ceil(8)];
            pack(&codes, bits, &mut bytes);
            for first in 0..codes.len() {
                let mut found = vec![0; codes.len() - first];
                unpack(&bytes[first * bits / 8..], first * bits % 8, bits, &mut found);
                assert_eq!(found, codes[first..], "{bits} bits from {first}");
            }
        }
        let mut byte = [0];
        pack(&[1, 0xfffe], 4, &mut byte);
        assert_eq!(byte, [0xe1]);
    }
}
