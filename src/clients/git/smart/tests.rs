use std::io::Write;

use fakes::mutation::mutate_sample;
use flate2::{Compression, write::ZlibEncoder};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::{pack, wire};
use crate::clients::git::object::{Commit, Kind, Object, Oid, Tree, compute_sha1};

/// Builds a pack with a valid checksum from `(header, uncompressed data)` entries.
fn build_pack(entries: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let mut pack = [b"PACK\0\0\0\x02", &(entries.len() as u32).to_be_bytes()[..]].concat();
    for (header, data) in entries {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::none());
        encoder.write_all(data).unwrap();
        pack.extend([&header[..], &encoder.finish().unwrap()].concat());
    }
    pack.extend(compute_sha1(&[&pack]));
    pack
}

/// A delta of under 16 bytes, then its base, the blob `hello`.
fn build_delta_pack(delta: &[u8]) -> Vec<u8> {
    let header =
        [&[0x70 | delta.len() as u8], &Oid::from_contents(Kind::Blob, b"hello").0[..]].concat();
    build_pack(&[(header, delta.into()), (vec![0x35], b"hello".into())])
}

fn encode_packets(payloads: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let framed = payloads
        .iter()
        .map(AsRef::as_ref)
        .flat_map(|payload| [format!("{:04x}", payload.len() + 4).as_bytes(), payload].concat());
    framed.chain(*b"0000").collect()
}

#[test]
fn delta_can_precede_base() {
    let objects = pack::decode_pack(&build_delta_pack(&[5, 4, 0x91, 1, 3, 1, b'!'])).unwrap();
    assert_eq!(objects, ["hello", "ell!"].map(|text| Object::new(Kind::Blob, text)));
}

#[test]
fn oversized_object_is_rejected_before_allocation() {
    let oversized_length = [0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
    let non_delta_pack = build_pack(&[([&[0xb0], &oversized_length[..]].concat(), Vec::new())]);
    for pack in [non_delta_pack, build_delta_pack(&[&[5], &oversized_length[..]].concat())] {
        assert!(pack::decode_pack(&pack).unwrap_err().message.contains("larger than the limit"));
    }
}

#[test]
fn truncated_ref_listing_is_rejected() {
    let body =
        encode_packets(&["a", "b"].map(|name| format!("{} refs/tags/{name}\n", "1".repeat(40))));
    assert_eq!(wire::parse_listing(&body).unwrap().refs.len(), 2);
    assert!((0..body.len()).all(|end| wire::parse_listing(&body[..end]).is_err()));
}

#[test]
fn push_rejection_includes_hook_output() {
    let report = encode_packets(&["unpack ok\n", "ng refs/heads/main pre-receive hook declined\n"]);
    let response =
        encode_packets(&[&b"\x02\x07no Fridays\n"[..], &[b"\x01", &report[..]].concat()]);
    let expected = wire::PushReport::Rejected("pre-receive hook declined: no Fridays".into());
    assert_eq!(wire::parse_report(&response, "refs/heads/main"), Ok(expected));
    assert!(wire::parse_report(&response, "refs/heads/other").unwrap_err().is_transient());
}

#[test]
fn response_over_packet_limit_is_rejected() {
    let error = wire::parse_fetch_response(&encode_packets(&vec![""; 1_000_001])).unwrap_err();
    assert!(error.message.contains("over 1000000 packets"), "{error}");
}

/// Returns one valid response or object of each kind.
fn build_valid_samples() -> Vec<Vec<u8>> {
    let id = "1".repeat(40);
    let oid = Oid::from_contents(Kind::Blob, b"hello");
    let pack = build_delta_pack(&[5, 4, 0x91, 1, 3, 1, b'!']);
    let report = encode_packets(&["unpack ok\n", "ng HEAD declined\n"]);
    vec![
        encode_packets(&["version 2\n", "ls-refs=unborn\n", "fetch=shallow filter\n"]),
        encode_packets(&[
            format!("{id} HEAD\0filter symref=HEAD:refs/heads/a\n"),
            format!("{id} v^{{}}"),
        ]),
        encode_packets(&[
            format!("{id} HEAD symref-target:refs/heads/a"),
            format!("{id} v peeled:{id}"),
        ]),
        encode_packets(&[format!("shallow {id}\n").into_bytes(), [b"\x01", &pack[..]].concat()]),
        encode_packets(&[&b"\x02hook\n"[..], &[b"\x01", &report[..]].concat()]),
        format!("tree {id}\nparent {id}\ncommitter A <a> 1800000000 +0100\n\nText\n").into(),
        [b"100644 a\0", &oid.0[..], b"40000 b\0", &oid.0, b"160000 c\0", &oid.0].concat(),
        pack[..pack.len() - 20].into(),
    ]
}

/// Random bytes mixed with protocol keywords, so that inputs pass the first validation.
fn generate_random_payload() -> impl Strategy<Value = Vec<u8>> {
    let keywords = select(vec![
        "version 2",
        "fetch=",
        "shallow ",
        "peeled:",
        "symref-target:",
        "HEAD",
        "^{}",
        "ERR ",
        "ok ",
        "ng ",
        "tree ",
        "parent ",
        "committer ",
        "100644 ",
        "0000",
        "0001",
        "0003",
        "0009",
        "\x01",
        "\x02",
        "\0",
        " ",
        "\n",
        "1111111111111111111111111111111111111111",
    ]);
    vec(prop_oneof![3 => keywords.prop_map(Vec::from), 1 => vec(any::<u8>(), 0..6)], 0..8)
        .prop_map(|parts| parts.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn parsers_do_not_panic_on_random_input(payloads in vec(generate_random_payload(), 0..5)) {
        for body in [encode_packets(&payloads), payloads.concat()] {
            let _ = (wire::parse_advertisement(&body), wire::parse_listing(&body), wire::parse_fetch_response(&body));
            let _ = (wire::parse_report(&body, "HEAD"), Commit::parse(&body), Tree::parse(&body.clone().into()));
            prop_assert!(pack::decode_pack(&body).is_err());
        }
    }

    #[test]
    fn parsers_do_not_panic_on_mutated_response(seed: u64) {
        let body = mutate_sample(seed, &build_valid_samples(), &["0000", "0001", "ffff", "+004", "\0", " ", "\n", "é"]);
        let _ = (wire::parse_advertisement(&body), wire::parse_listing(&body), wire::parse_fetch_response(&body));
        let _ = (wire::parse_report(&body, "HEAD"), Commit::parse(&body), Tree::parse(&body.clone().into()));
        if let Ok(objects) = pack::decode_pack(&[&body[..], &compute_sha1(&[&body])].concat()) {
            prop_assert!(objects.iter().all(|object| object.id == Oid::from_contents(object.kind, &object.data)));
        }
    }

    #[test]
    fn random_pack_with_valid_checksum_does_not_panic(
        entries in vec((vec(any::<u8>(), 1..24), vec(any::<u8>(), 0..16)), 0..4),
        size in 0..8u8,
        instructions in vec(any::<u8>(), 0..13),
    ) {
        let _ = pack::decode_pack(&build_pack(&entries));
        if let Ok(objects) = pack::decode_pack(&build_delta_pack(&[&[5, size], &instructions[..]].concat())) {
            prop_assert_eq!(objects[1].data.len(), usize::from(size));
        }
    }

    #[test]
    fn pack_round_trips_and_detects_corruption(blobs in vec(vec(any::<u8>(), 0..200), 0..4), index: usize) {
        let objects = Vec::from_iter(blobs.into_iter().map(|data| Object::new(Kind::Blob, data)));
        let mut pack = pack::encode_pack(&objects);
        prop_assert!(pack::decode_pack(&pack).unwrap().iter().rev().eq(&objects));
        let index = index % pack.len();
        pack[index] ^= 1;
        prop_assert!(pack::decode_pack(&pack).is_err());
    }
}
