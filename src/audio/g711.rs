//! The telephone's two logarithmic encodings (ITU-T G.711): a sign, a 3-bit exponent and a 4-bit mantissa.

const SIGN: u8 = 0x80;
/// Added to a magnitude so that mu-law's segments start at powers of two.
const MU_BIAS: u16 = 0x84;
/// A-law inverts every other bit on the wire.
const A_MASK: u8 = 0x55;

pub(super) fn expand_mu(code: u8) -> i16 {
    let (exponent, mantissa) = (!code >> 4 & 7, u16::from(!code & 15));
    let magnitude = ((((mantissa << 3) + MU_BIAS) << exponent) - MU_BIAS) as i16;
    if code & SIGN == 0 { -magnitude } else { magnitude }
}

pub(super) fn compress_mu(sample: i16) -> u8 {
    let biased = (sample.unsigned_abs() + MU_BIAS).min(0x7fff);
    let exponent = biased.ilog2() as u8 - 7;
    let mantissa = (biased >> (exponent + 3) & 15) as u8;
    !(if sample < 0 { SIGN } else { 0 } | exponent << 4 | mantissa)
}

pub(super) fn expand_a(code: u8) -> i16 {
    let code = code ^ A_MASK;
    let (exponent, midpoint) = (code >> 4 & 7, i16::from(code & 15) << 4 | 8);
    let magnitude = if exponent == 0 { midpoint } else { (midpoint + 0x100) << (exponent - 1) };
    if code & SIGN == 0 { -magnitude } else { magnitude }
}

pub(super) fn compress_a(sample: i16) -> u8 {
    let (sign, magnitude) = if sample < 0 { (0, !sample) } else { (SIGN, sample) };
    let exponent = (magnitude | 0xff).ilog2() as u8 - 7;
    let mantissa = (magnitude >> (exponent.max(1) + 3) & 15) as u8;
    (sign | exponent << 4 | mantissa) ^ A_MASK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_expand_to_the_values_of_the_standard() {
        assert_eq!([0x00, 0x70, 0x80, 0xfe, 0xff].map(expand_mu), [-32124, -120, 32124, 8, 0]);
        assert_eq!([0x2a, 0x55, 0xaa, 0xd5, 0x00].map(expand_a), [-32256, -8, 32256, 8, -5504]);
    }
}
