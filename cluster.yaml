# Two single-threaded worker processes on this machine:  netjoin join ... --cluster cluster.yaml
# They use TLS, on loopback only. docs/reference/cluster.md has the other keys, and files for other clusters.
version: 1
module: distributed
class: LocalCluster
kwargs:
  n_workers: 2
  threads_per_worker: 1
  host: 127.0.0.1
