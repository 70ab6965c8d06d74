#!/usr/bin/env bash
# On an EC2 spot node: wait for its two minutes' notice, and then have Ray drain the node.
# Ray's launcher does not do this itself. The argument is the cluster's address.
set -uo pipefail
metadata=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}

ask() { curl --silent --fail --max-time 2 --noproxy '*' "$@"; }

until
  token=$(ask -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$metadata/latest/api/token") &&
    ask -H "X-aws-ec2-metadata-token: $token" "$metadata/latest/meta-data/spot/instance-action"
do
  sleep 5
done
exec ray drain-node --address "$1" --reason DRAIN_NODE_REASON_PREEMPTION \
  --reason-message "spot notice" --deadline-remaining-seconds 100
