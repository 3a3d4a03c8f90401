from jax_ext.examples.lidar import main

if __name__ == "__main__":
    main()
