from mpi4py import MPI

comm = MPI.COMM_WORLD
mine = comm.rank + 1  # @before
total = comm.allreduce(mine)  # @reduce
print(f"rank {comm.rank} total {total}\n", end="", flush=True)  # @after
