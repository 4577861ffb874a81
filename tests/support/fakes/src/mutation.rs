//! Test utility: mutates valid input, for fuzzing parsers.

use fastrand::Rng;

/// Mutates one of `samples`, deterministically for `seed`. `tokens` are the format's keywords.
pub fn mutate_sample(seed: u64, samples: &[impl AsRef<[u8]>], tokens: &[&str]) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    let mut bytes = rng.choice(samples).unwrap().as_ref().to_vec();
    for _ in 0..rng.choice([1, 1, 1, 2, 2, 3, 6]).unwrap() {
        let start = rng.usize(..=bytes.len());
        let length = rng.choice([0, 0, 1, 1, 2, 4, 16]).unwrap().min(bytes.len() - start);
        let token = rng.choice(tokens).unwrap();
        let replacement = match rng.u8(..10) {
            0 => Vec::new(),
            1 => (0..length).map(|_| rng.u8(..)).collect(),
            2 => bytes[start..start + length].iter().map(|b| b ^ (1 << rng.u8(..8))).collect(),
            3 | 4 => {
                let other_sample = rng.choice(samples).unwrap().as_ref();
                let offset = rng.usize(..=other_sample.len());
                other_sample[offset..].iter().take(rng.usize(1..48)).copied().collect()
            }
            5 => token.repeat(rng.usize(2..200)).into(),
            _ => token.as_bytes().into(),
        };
        bytes.splice(start..start + length, replacement);
    }
    bytes
}
