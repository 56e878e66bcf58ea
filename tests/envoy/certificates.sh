#!/bin/sh
# Fills the current folder with certificates, made with `openssl` as operators make them.
# Each NAME.pem has its key in NAME.key.
set -eu

ec() { openssl ecparam -name "${2:-prime256v1}" -genkey -noout -out "$1.key"; }
key() { [ -e "$1.key" ] || ec "$1"; }

# self_signed NAME [OPTION...]: the default configuration adds CA:TRUE.
self_signed() {
    name=$1 && shift && key "$name"
    openssl req -x509 -key "$name.key" -subj "/O=lab/CN=$name" -days 30 -out "$name.pem" "$@"
}

# issue NAME ISSUER EXTENSIONS [OPTION...]: semicolons divide the extensions.
issue() {
    name=$1 issuer=$2 extensions=$3 && shift 3 && key "$name"
    echo "$extensions" | tr ';' '\n' >extensions
    [ -z "$extensions" ] || set -- -extfile extensions "$@"
    openssl req -new -key "$name.key" -subj "/O=${ORG:-lab}/CN=$name" |
        openssl x509 -req -CA "$issuer.pem" -CAkey "$issuer.key" -CAcreateserial -days 30 -out "$name.pem" "$@"
}

# as_ca ISSUER OPTION...: only `openssl ca` sets dates and revokes.
as_ca() {
    issuer=$1 && shift && touch "$issuer.index"
    printf '[ca]\ndefault_ca=own\n[own]\ndatabase=%s.index\nnew_certs_dir=.\nrand_serial=yes\nserial=serial\npolicy=any\ndefault_md=sha256\n[any]\ncommonName=supplied\n' "$issuer" >ca.conf
    openssl ca -batch -notext -config ca.conf -cert "$issuer.pem" -keyfile "$issuer.key" "$@"
}

# dated NAME FROM UNTIL EXTENSIONS
dated() {
    key "$1" && echo "$4" >extensions
    openssl req -new -key "$1.key" -subj "/CN=$1" -out request
    as_ca ca -in request -startdate "$2" -enddate "$3" -extfile extensions -out "$1.pem"
}

# chain NAME PART...: the first part's key goes with it.
chain() {
    name=$1 && shift && cp "$1.key" "$name.key"
    for part; do cat "$part.pem"; done >"$name.pem"
}

names='subjectAltName=DNS:agent.dc1.consul,IP:10.0.0.1,URI:spiffe://lab.consul/agent,email:ops@lab.consul'
is_ca='basicConstraints=critical,CA:TRUE'

self_signed ca
self_signed other-ca
self_signed self-signed
openssl genrsa -out rsa-ca.key 2048 && self_signed rsa-ca
openssl genrsa -out rsa-1024-ca.key 1024 && self_signed rsa-1024-ca
ec v1-ca && openssl req -new -key v1-ca.key -subj /CN=v1-ca | openssl x509 -req -signkey v1-ca.key -out v1-ca.pem
ec same-name-ca && openssl req -x509 -key same-name-ca.key -subj /O=lab/CN=ca -out same-name-ca.pem

issue agent ca "$names"
issue v1 ca ''
issue ca-true ca "$is_ca"
issue under-v1-ca v1-ca ''
issue under-rsa-1024-ca rsa-1024-ca "$names"
issue under-same-name-ca same-name-ca ''
issue wildcard ca 'subjectAltName=DNS:*.dc1.consul'
issue agent.dc1.consul ca 'basicConstraints=CA:FALSE'
issue policies ca 'certificatePolicies=critical,1.2.3.4'
issue unknown-critical ca '1.2.3.4=critical,ASN1:NULL'
issue client-only ca 'extendedKeyUsage=clientAuth'
issue spiffe ca "$names;keyUsage=digitalSignature"
issue no-signing ca 'keyUsage=keyAgreement'
issue sha1 rsa-ca "$names" -sha1
issue md5 rsa-ca "$names" -md5
issue pss rsa-ca "$names" -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest
cp rsa-ca.key rsa.key && issue rsa ca "$names"
cp rsa-1024-ca.key rsa-1024.key && issue rsa-1024 ca "$names"
ec p384 secp384r1 && issue p384 ca "$names"
openssl genpkey -algorithm ed25519 -out ed25519.key && issue ed25519 ca "$names"
dated expired 20200101000000Z 20210101000000Z "$names"
dated future 20900101000000Z 20910101000000Z "$names"
dated expired-ca 20200101000000Z 20210101000000Z "$is_ca"
issue under-expired-ca expired-ca "$names"
chain stolen agent && cp v1.key stolen.key

issue middle ca "$is_ca,pathlen:0"
issue below middle "$names"
issue too-deep-ca middle "$is_ca"
issue too-deep too-deep-ca "$names"
issue under-leaf agent "$names"
chain with-middle below middle
chain disordered below other-ca ca middle
chain too-long too-deep too-deep-ca middle
chain through-leaf under-leaf agent

printf '%s\nnameConstraints=critical,permitted;dirName:lab,permitted;DNS:consul\n[lab]\nO=lab\n' "$is_ca" >constraints
issue constrained ca '' -extfile constraints
issue inside constrained 'subjectAltName=DNS:agent.dc1.consul'
issue outside-dns constrained 'subjectAltName=DNS:agent.example'
(ORG=elsewhere && issue outside-directory constrained 'subjectAltName=DNS:agent.dc1.consul')

issue revoked ca "$names"
as_ca ca -revoke revoked.pem
as_ca ca -gencrl -crldays 30 -out ca.crl
as_ca middle -gencrl -crldays 30 -out middle.crl
cat ca.pem ca.crl >ca-with-crl.pem

# The same CA, saved in other ways.
cat other-ca.pem ca.pem >bundle.pem
openssl x509 -in ca.pem -text -out ca-with-text.pem
openssl x509 -in ca.pem -trustout -addtrust serverAuth -out ca-trusted.pem
openssl x509 -in ca.pem -trustout -addreject serverAuth -out ca-rejected.pem
openssl x509 -in ca.pem -outform der -out ca.der
cat ca.key ca.pem >ca-with-key.pem
sed 's/$/\r/' ca.pem >ca-windows.pem
printf %s "$(cat ca.pem)" >ca-unfinished-line.pem

# Keys of clients, in each format.
openssl pkcs8 -topk8 -nocrypt -in agent.key -out agent-pkcs8.key
openssl ec -in agent.key -no_public -out agent-no-public.key
{ openssl ecparam -name prime256v1 && cat agent.key; } >agent-with-parameters.key
openssl rsa -in rsa.key -traditional -out rsa-pkcs1.key
openssl pkcs8 -topk8 -in agent.key -passout pass:word -out agent-locked.key
openssl pkcs12 -export -in agent.pem -inkey agent.key -passout pass:word -out agent.p12
cat agent.key agent.pem >agent-both.pem

openssl x509 -in agent.pem -noout -fingerprint -sha256 | cut -d= -f2 >agent.hash
openssl x509 -in v1.pem -noout -pubkey | openssl pkey -pubin -outform der | openssl dgst -sha256 -binary | base64 >v1.spki
