import time


def main():
    total, names = 0, {"a": 1, "b": [2, 3]}
    for number in range(10**9):
        total += number  # @stop
        time.sleep(1 if number > len(names) * 100 else 0)


main()
