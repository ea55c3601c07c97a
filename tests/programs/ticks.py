import os
import socket
import time

host = socket.gethostname()
os.write(1, f"{host} is up\n".encode())  # @up
while not os.path.exists("end"):
    time.sleep(0.05)  # @tick
os.write(1, f"{host} is done\n".encode())
