//! RFC 5929's tls-server-end-point, which binds a SCRAM login to the server's certificate.

use openssl::asn1::Asn1Object;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::x509::X509Ref;

const SEQUENCE: u8 = 0x30;
const OBJECT_IDENTIFIER: u8 = 0x06;
const FIRST_FIELD: u8 = 0xa0;

/// The certificate under its own signature's hash, with SHA-256 in place of MD5 and SHA-1.
pub(super) fn of(certificate: &X509Ref) -> Option<Vec<u8>> {
    let digest = match certificate.signature_algorithm().object().nid() {
        Nid::RSASSAPSS => pss_digest(&certificate.to_der().ok()?)?,
        other => other.signature_algorithms()?.digest,
    };
    let digest = match digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(digest).ok()?.to_vec())
}

/// An RSA-PSS signature names its hash in its parameters (RFC 4055), which the openssl crate does
/// not show.
fn pss_digest(der: &[u8]) -> Option<Nid> {
    let (certificate, _) = element(der, SEQUENCE)?;
    let (_signed_part, rest) = element(certificate, SEQUENCE)?;
    let (algorithm, _) = element(rest, SEQUENCE)?;
    let (_name, rest) = element(algorithm, OBJECT_IDENTIFIER)?;
    let (parameters, _) = element(rest, SEQUENCE)?;
    let Some((hash, _)) = element(parameters, FIRST_FIELD) else { return Some(Nid::SHA1) };
    let (name, _) = element(element(hash, SEQUENCE)?.0, OBJECT_IDENTIFIER)?;
    [Nid::SHA1, Nid::SHA224, Nid::SHA256, Nid::SHA384, Nid::SHA512].into_iter().find(|digest| {
        digest.short_name().and_then(Asn1Object::from_str).is_ok_and(|it| it.as_slice() == name)
    })
}

/// If `der` begins with an element that has this tag, gives its contents and what follows it.
fn element(der: &[u8], tag: u8) -> Option<(&[u8], &[u8])> {
    let (&length, rest) = der.strip_prefix(&[tag])?.split_first()?;
    if length < 0x80 {
        return rest.split_at_checked(length.into());
    }
    let (digits, rest) = rest.split_at_checked((length & 0x7f).into())?;
    let add_digit =
        |length: usize, &digit| length.checked_mul(256)?.checked_add(usize::from(digit));
    rest.split_at_checked(digits.iter().try_fold(0, add_digit)?)
}
