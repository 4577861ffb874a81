//! Property test on generated YAML: an edit changes only the target's bytes and loaded value.

use fastrand::Rng;

use super::{values::FILE, *};

/// Marks the position of each scalar during generation.
const PLACEHOLDER: char = '\u{1}';
const SCALARS: [&str; 9] =
    ["v1", "1.20", "'it''s'", "\"a\\\"é\"", "''", "~", "true", "two words", "ü"];
const TAGS: [&str; 8] = ["v2", "1.2.3", "1.10", "007", "off", "3e7", "2024_01", "sha-abc"];

struct YamlGenerator {
    rng: Rng,
    text: String,
    indent: usize,
    /// The path segments of each placeholder.
    placeholder_paths: Vec<Vec<String>>,
}

impl YamlGenerator {
    fn write_placeholder(&mut self, segments: &[String]) {
        self.text.push(PLACEHOLDER);
        self.placeholder_paths.push(segments.to_vec());
    }

    fn write_key(&mut self, index: usize) -> String {
        let key = format!("{}{index}", self.rng.choice(["k", "é", "a.b/", "two words"]).unwrap());
        let quote = self.rng.choice(["", "", "'", "\""]).unwrap();
        self.text += &format!("{quote}{key}{quote}:");
        key
    }

    fn end_line(&mut self) {
        self.text +=
            self.rng.choice(["\n", "\n", "  # k0: v1\n", "\n\n", "\n# ü\n", " \n"]).unwrap();
    }

    fn write_flow(&mut self, segments: &[String]) {
        if segments.len() > 4 || self.rng.bool() {
            return self.write_placeholder(segments);
        }
        let is_map = self.rng.bool();
        self.text += if is_map { "{" } else { "[" };
        for index in 0..self.rng.usize(1..4) {
            self.text += if index > 0 { ", " } else { "" };
            let segment = if is_map { self.write_key(index) } else { index.to_string() };
            self.text.push(' ');
            self.write_flow(&[segments, &[segment]].concat());
        }
        self.text += if is_map { "}" } else { " ]" };
    }

    fn write_block(&mut self, segments: &[String], is_map: bool) {
        let indentation = " ".repeat(self.indent * segments.len());
        for index in 0..self.rng.usize(1..5) {
            self.text += &indentation;
            self.text += if is_map { "" } else { "-" };
            let segment = if is_map { self.write_key(index) } else { index.to_string() };
            let segments = [segments, &[segment]].concat();
            match self.rng.usize(..6) {
                0 | 1 if segments.len() < 4 => {
                    self.end_line();
                    let is_map = self.rng.bool();
                    self.write_block(&segments, is_map);
                }
                2 => {
                    self.text += &format!(" |\n{indentation}  k0: v1\n\n{indentation}    # text\n")
                }
                _ => {
                    self.text += &" ".repeat(self.rng.usize(1..3));
                    self.write_flow(&segments);
                    self.end_line();
                }
            }
        }
    }
}

fn load_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

#[test]
fn edit_changes_only_target_value() {
    let mut checked_count = 0;
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let text = String::new();
        let indent = rng.usize(1..6);
        let mut generator =
            YamlGenerator { rng: rng.fork(), text, indent, placeholder_paths: Vec::new() };
        generator.write_block(&[], true);
        let Some(target) = rng.choice(0..generator.placeholder_paths.len()) else { continue };
        let segments = &generator.placeholder_paths[target];
        let tag = rng.choice(TAGS).unwrap();

        let encoded = rng.choice(FILE_ENCODINGS).unwrap()(&generator.text);
        let mut fragments = Vec::new();
        for fragment in encoded.split(PLACEHOLDER) {
            fragments.extend([fragment, rng.choice(SCALARS).unwrap()]);
        }
        fragments.pop();
        let before = fragments.concat();
        let prefix = fragments[..2 * target + 1].concat();
        let suffix = fragments[2 * target + 2..].concat();

        let key = segments
            .iter()
            .map(|segment| segment.replace('.', r"\."))
            .collect::<Vec<_>>()
            .join(".");
        let mut files = build_files(&[(FILE, &before)]);
        let result = run_promotion(
            &mut files,
            &values::build_mechanism(&[&key], "Tag"),
            &build_image_state(&[(API, tag)]),
            PinMode::Digest,
        );
        assert_eq!(result.err(), None, "seed {seed}:\n{before}");
        let after = get_file_text(&files, FILE);
        let value = after.strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(&suffix));
        assert_eq!(value.map(|value| value.trim_matches(['"', '\''])), Some(tag), "seed {seed}");

        let mut expected = load_yaml(&before);
        let pointer: String =
            segments.iter().map(|segment| format!("/{}", segment.replace('/', "~1"))).collect();
        *expected.pointer_mut(&pointer).unwrap() = tag.into();
        assert_eq!(load_yaml(&after), expected, "seed {seed}");
        checked_count += 1;
    }
    assert!(checked_count > 250, "only {checked_count} files had a scalar");
}
