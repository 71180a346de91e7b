"""The software NIC, which carries RDMA traffic between ranks that share a host with no network."""
